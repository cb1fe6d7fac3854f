# shellcheck shell=bash
# Sourced from the project's root: names the cache and puts the Python tools on PATH.
LAMEDUCK_TEST_CACHE=$(realpath -m "${LAMEDUCK_TEST_CACHE:-target/test-cache}")
export LAMEDUCK_TEST_CACHE PATH=$LAMEDUCK_TEST_CACHE/venv/bin:$PATH

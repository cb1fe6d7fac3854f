#!/bin/sh
# install.sh FOLDER: installs FOLDER/lameduck with FOLDER/config, on a machine that is about to become an image.
set -eu

mkdir -p /etc/lameduck
cp -R "$1/config/." /etc/lameduck
chmod -R go-w /etc/lameduck
chmod +x "$1/lameduck"
"$1/lameduck" check
# With --root nothing starts, so the builder's own shutdown drains nothing and leaves no run in the image.
"$1/lameduck" install --root /
rm -r "$1"

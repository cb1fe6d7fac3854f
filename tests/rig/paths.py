"""Where the project, the cache and short-lived sockets are."""

import os
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("LAMEDUCK_TEST_CACHE") or PROJECT / "target/test-cache").resolve()


def socket_dir() -> Path:
    """A new directory for the caller to remove. pytest's own are too long for a socket's 108-byte path."""
    return Path(tempfile.mkdtemp(prefix="lameduck-", dir="/tmp"))

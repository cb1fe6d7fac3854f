"""File locks in the cache, which hold across xdist workers and separate pytest runs."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rig.paths import CACHE

# An emulated guest takes a whole core while it is busy.
SLOTS = int(os.environ.get("LAMEDUCK_TEST_GUESTS", "2"))


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    with _open(name) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def guest_slot() -> Iterator[None]:
    """Waits for the right to run guests."""
    # Only the head of the queue polls, so that a run which has just freed a slot cannot take it straight back.
    with exclusive("slot-queue"):
        while not (slot := _free_slot()):
            time.sleep(0.1)
    with slot:
        yield


def _free_slot() -> IO[str] | None:
    for number in range(SLOTS):
        file = _open(f"slot-{number}")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            return file
    return None


def _open(name: str) -> IO[str]:
    directory = CACHE / "locks"
    directory.mkdir(parents=True, exist_ok=True)
    return (directory / name).open("w")

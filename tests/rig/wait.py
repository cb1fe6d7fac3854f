"""Waiting for something to become true."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long, so it can allow for a machine under heavy load.
TIMEOUT = 60.0


def until(predicate: Callable[[], T | None], timeout: float = TIMEOUT, what: str = "", interval: float = 0.05) -> T:
    """Returns the first true value of `predicate`."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what or 'a condition'}")
        time.sleep(interval)
    return value

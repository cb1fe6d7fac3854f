"""Running a server as `nobody`: some refuse root, and others would change the host with it."""

import os
import shutil
from pathlib import Path

from rig.paths import socket_dir
from rig.process import Argument

NOBODY = 65534


def directory() -> Path:
    """A new directory that the server may write, for the caller to remove. pytest's own are closed to others."""
    path = socket_dir()
    hand_over(path)
    return path


def hand_over(path: Path) -> None:
    if os.geteuid() == 0:
        shutil.chown(path, NOBODY, NOBODY)


def command(*argv: Argument) -> list[Argument]:
    prefix = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if os.geteuid() == 0 else []
    return [*prefix, *argv]

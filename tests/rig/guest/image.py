"""Root images, built once into the cache."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from rig.guest import locks
from rig.paths import CACHE

SUITES = {247: "bullseye", 252: "bookworm", 257: "trixie"}
DEFAULT_SYSTEMD = 252

_BUILDER = Path(__file__).with_name("build-image")


def root_image(systemd: int, cloud_init: bool = False) -> Path:
    """The directory that holds disk.img, vmlinuz and initrd.img."""
    suite = SUITES[systemd]
    extra = ["cloud-init"] if cloud_init else []

    def build(out: Path) -> None:
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        log = out / "build.log"
        with log.open("w") as file:
            done = subprocess.run([*sudo, _BUILDER, suite, out, *extra], stdout=file, stderr=subprocess.STDOUT)
        if done.returncode != 0:
            raise RuntimeError(f"cannot build the {suite} image:\n{log.read_text()[-4000:]}")

    return cached("-".join([suite, *extra]), _BUILDER.read_text(), build)


def cached(name: str, recipe: str, build: Callable[[Path], None]) -> Path:
    """A directory that `build` has filled. A changed `recipe` gives a new one."""
    directory = CACHE / "guests" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
    done = directory / "done"
    with locks.exclusive(directory.name):
        if not done.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            build(directory)
            done.touch()
    return directory

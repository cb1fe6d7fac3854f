"""The packages of the binary under test, and what the tests ask of a guest."""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from rig import binary, tools
from rig.guest import Guest
from rig.paths import PROJECT
from rig.wait import until


@pytest.fixture(scope="session")
def build(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """Runs packaging/build with these arguments, and gives the folder that it wrote."""
    built = tmp_path_factory.mktemp("built")
    for program in binary.path().parent.glob("terraform-provider-lameduck"):
        shutil.copy(program, built)
    shutil.copy(binary.path(), built / "lameduck")
    # As a release build is already.
    subprocess.run([tools.program("strip"), *built.iterdir()], check=True)

    def run(*arguments: str) -> Path:
        out = tmp_path_factory.mktemp("dist")
        command = [PROJECT / "packaging/build", "--binary", built / "lameduck", "--out", out, *arguments]
        subprocess.run(command, env=tools.environment(built), check=True)
        return out

    return run


@pytest.fixture(scope="session")
def dist(build: Callable[..., Path]) -> Path:
    return build()


@pytest.fixture
def protected() -> Callable[[Guest], Any]:
    """Waits until the lock is held and the guard is active, and gives the status."""

    def wait(guest: Guest) -> Any:
        def status() -> Any:
            found = json.loads(guest.run("lameduck status --json", check=False).stdout or "null")
            return found if found and found["protection"]["lock"] and found["protection"]["guard"] else None

        try:
            return until(status, 180, "the lock and the guard", interval=2)
        except TimeoutError as error:
            error.add_note(guest.run("lameduck status 2>&1; journalctl -n 40 -u 'lameduck*'", check=False).stdout)
            raise

    return wait

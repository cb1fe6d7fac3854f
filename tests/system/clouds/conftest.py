"""A drain that a test can hold, fail and look at, and the stand-in for each cloud."""

from collections.abc import Callable
from pathlib import Path

import pytest

from rig.http import Server
from rig.wait import until
from standins.aws_api import AutoScaling
from standins.aws_imds import Imds
from standins.azure import Azure
from standins.gcp import Metadata


class Work:
    """One step, which runs until `finish`."""

    def __init__(self, directory: Path) -> None:
        self._log, self._exit = directory / "work.log", directory / "work.exit"
        self._log.touch()
        self.step = f"""
            [[step]]
            name = "work"
            run = '''
                echo "$LAMEDUCK_KIND $LAMEDUCK_SECONDS_LEFT" >>{self._log}
                until [ -s {self._exit} ]; do sleep 0.1; done
                exit $(cat {self._exit})'''
            undo = "echo undone >>{self._log}"
        """

    def finish(self, code: int = 0) -> None:
        self._exit.write_text(str(code))

    def history(self) -> list[str]:
        """The kind of each attempt, and "undone" for each undo."""
        return [line.split()[0] for line in self._log.read_text().splitlines()]

    def wait_for(self, *history: str) -> None:
        until(lambda: self.history() == list(history), what=f"the step's history to be {history}")

    def seconds_left(self) -> int:
        """At the first attempt."""
        return int(self._log.read_text().split()[1])


@pytest.fixture
def work(tmp_path: Path) -> Work:
    return Work(tmp_path)


@pytest.fixture
def polled() -> Callable[..., None]:
    """`polled(server, "spot")` waits until the agent has read that path often enough to have acted on it."""

    def wait(server: Server, path: str, times: int = 3) -> None:
        start = len(server.requests)
        until(lambda: sum(path in seen.path for seen in server.requests[start:]) >= times, what=f"polls of {path}")

    return wait


@pytest.fixture
def condition() -> Callable[..., str]:
    """`condition(agent, "aws spot", ok=False)` waits for `status` to say so, and returns the detail."""

    def wait(agent, part: str, ok: bool = True, saying: str = "") -> str:
        def found():
            now = agent.status()["health"].get(part)
            return now if now and now["ok"] == ok and saying in now["detail"] else None

        return until(found, what=f"{part} to be {'ok' if ok else 'failing'}", interval=0.2)["detail"]

    return wait


@pytest.fixture
def imds(cleanup) -> Imds:
    return cleanup.enter_context(Imds())


@pytest.fixture
def group(cleanup, imds) -> AutoScaling:
    return cleanup.enter_context(AutoScaling(imds))


@pytest.fixture
def azure(cleanup) -> Azure:
    return cleanup.enter_context(Azure())


@pytest.fixture
def gce(cleanup) -> Metadata:
    return cleanup.enter_context(Metadata())

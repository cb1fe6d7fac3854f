"""How soon each cloud's watcher hears a notice, and what its polling costs."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from rig.http import Server
from rig.process import memory_mib, proc_status
from rig.wait import until
from standins.aws_imds import Imds
from standins.azure import Azure
from standins.gcp import Metadata

SAMPLES = 5
IDLE_SECONDS = 20
POLLS = 100_000


@dataclass
class Cloud:
    name: str
    server: Server
    give_notice: Callable[[], object]

    def config(self, keys: str = "") -> str:
        return f'[{self.name}]\nmetadata_url = "{self.server.url}"\n{keys}\n'


def stand_in(name: str, cleanup) -> Cloud:
    """Each with a notice that is polled for, which is the slower way to hear one."""
    server = cleanup.enter_context({"aws": Imds, "azure": Azure, "gcp": Metadata}[name]())
    notice = {"aws": lambda: server.interrupt(), "azure": lambda: server.schedule("Terminate")}
    return Cloud(name, server, notice.get(name, lambda: server.shut_down(state="STOPPING")))


CLOUDS = ["aws", "azure", "gcp"]


def wait_for_next_poll(cloud: Cloud) -> None:
    """Passes over the first two polls, whose pauses are short ones."""
    path = {"aws": "instance-action", "azure": "scheduledevents", "gcp": "shutdown-details"}[cloud.name]

    def polls() -> int:
        return sum(path in seen.path for seen in cloud.server.requests)

    before = max(polls(), 2)
    until(lambda: polls() > before, interval=0.002)


def open_files(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def cpu_seconds(pid: int) -> float:
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


@pytest.mark.parametrize("name", CLOUDS)
def test_notice_to_first_step(name, cleanup, start_agent, record):
    """From the stand-in showing a notice to the first step's request reaching a server, at the default interval.

    The worst of 5 fresh agents. One gets its notice just after a poll, which is the worst case; the others at random.
    """
    times = []
    for sample in range(SAMPLES):
        cloud, target = stand_in(name, cleanup), cleanup.enter_context(Server())
        agent = start_agent(cloud.config() + f'[[step]]\nname = "first"\nhttp = {{ url = "{target.url}" }}')
        wait_for_next_poll(cloud)
        time.sleep(random.random() if sample else 0.005)
        given = time.monotonic()
        cloud.give_notice()
        times.append(target.wait_for_request().at - given)
        agent.stop()
    record(f"`[{name}]`: notice to first step, worst of {SAMPLES}", max(times), "s", at_most=1.1)


def test_cost_of_polling(cleanup, start_agent, record, record_memory):
    """Scheduler time and memory of an agent for each cloud, side by side, for 20 s at the default pace."""
    agents = {name: start_agent(stand_in(name, cleanup).config()).process.pid for name in CLOUDS}
    time.sleep(2)
    before, began = {name: cpu_seconds(pid) for name, pid in agents.items()}, time.monotonic()
    time.sleep(IDLE_SECONDS)
    for name, pid in agents.items():
        share = (cpu_seconds(pid) - before[name]) / (time.monotonic() - began)
        record(f"`[{name}]`: CPU while polling", 100 * share, "% of a core", at_most=0.1)
        record_memory(f"Polling `[{name}]`", proc_status(pid))


@pytest.mark.timeout(900)
def test_nothing_grows(cleanup, start_agent, record):
    """One agent polls three stand-ins as fast as they answer. Measured after 5,000 requests, and twice 100,000 more.

    Memory is the anonymous part, since the kernel drops the binary's own pages as it likes. It takes a few minutes.
    """
    clouds = [stand_in(name, cleanup) for name in CLOUDS]
    pid = start_agent("".join(cloud.config('interval = "1us"') for cloud in clouds)).process.pid

    def size_after(polls: int) -> tuple[float, int]:
        while polls > 0:
            time.sleep(0.2)
            for cloud in clouds:
                polls -= len(cloud.server.requests)
                cloud.server.requests.clear()
        return memory_mib(proc_status(pid), "RssAnon"), open_files(pid)

    sizes = [size_after(5000), size_after(POLLS), size_after(POLLS)]
    for which, ((memory, files), (memory_later, files_later)) in zip(["first", "next"], pairwise(sizes), strict=True):
        span = f"over the {which} {POLLS:,} polls"
        record(f"Heap {span}", memory_later, "MiB", against=memory, against_what="before", at_most=1.05)
        record(f"Open files {span}", files_later, "files", against=files, against_what="before", at_most=1.1)

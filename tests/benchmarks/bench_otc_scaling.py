"""How soon `[otc_scaling]` hears its hook, and what its signed polls cost."""

import time
from pathlib import Path

from rig.http import Server
from rig.wait import until
from standins.otc_scaling import OtcScaling

SAMPLES = 3
IDLE_SECONDS = 20


def polling(cloud, start_agent, steps=""):
    """Returns just after the agent's third poll. The pauses before that are short ones."""
    agent = start_agent(f'[otc_scaling]\nmetadata_url = "{cloud.url}"\nendpoint_url = "{cloud.url}"\n{steps}')
    until(lambda: sum("scaling_instance_hook" in request.path for request in cloud.requests) >= 3, interval=0.002)
    time.sleep(0.005)
    return agent


def test_hook_to_first_step(cleanup, start_agent, record):
    """From the hook taking hold, just after a poll, to the first step's request reaching a server. The worst of 3."""
    times = []
    for _ in range(SAMPLES):
        cloud, target = cleanup.enter_context(OtcScaling()), cleanup.enter_context(Server())
        agent = polling(cloud, start_agent, f'[[step]]\nname = "first"\nhttp = {{ url = "{target.url}" }}')
        given = time.monotonic()
        cloud.scale_in()
        times.append(target.wait_for_request().at - given)
        agent.stop()
    record(f"`[otc_scaling]`: notice to first step, worst of {SAMPLES}", max(times), "s", at_most=1.1)


def test_cost_of_polling(cleanup, start_agent, record, record_memory):
    """Scheduler time and memory over 20 s at the default interval, over plain HTTP."""
    process = Path(f"/proc/{polling(cleanup.enter_context(OtcScaling()), start_agent).process.pid}")

    def cpu_seconds():
        return sum(int(task.read_text().split()[0]) for task in process.glob("task/*/schedstat")) / 1e9

    before, began = cpu_seconds(), time.monotonic()
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds() - before) / (time.monotonic() - began)
    record("`[otc_scaling]`: CPU while polling", 100 * share, "% of a core", at_most=0.1)
    record_memory("Polling `[otc_scaling]`", (process / "status").read_text())

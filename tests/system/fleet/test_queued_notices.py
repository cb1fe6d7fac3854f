"""A cloud's notice that waits for a fleet slot while the agent restarts or reloads."""

import time
from email.utils import formatdate

import pytest

from rig.http import Reply
from rig.scripted import Machine, step
from rig.wait import until
from standins.azure import Azure


class FailingAzure(Azure):
    is_down = False

    def handle(self, request):
        return Reply(500) if self.is_down else super().handle(request)


@pytest.fixture
def azure(cleanup):
    return cleanup.enter_context(FailingAzure())


@pytest.fixture
def fleet(consul, fleet_on):
    return fleet_on(consul)


@pytest.fixture
def config(fleet, azure):
    def config(interval="100ms"):
        table = f'[azure]\nmetadata_url = "{azure.url}"\ngate = false\ninterval = "{interval}"\n'
        return 'timeout = "30s"\n' + fleet.table("m") + table + step("work", check=True)

    return config


@pytest.fixture(params=["restart", "reload"])
def stop_watching(request, config):
    return lambda agent: agent.restart() if request.param == "restart" else agent.reconfigure(config("150ms"))


def test_one_that_has_begun_by_the_next_poll_drains(fleet, azure, start_agent, config, stop_watching):
    fleet.holder("holder")
    machine = Machine(start_agent(config()))
    event = azure.schedule("Reboot", 800)
    fleet.wait_for("queue", lambda queue: "m" in queue)
    azure.is_down = True
    stop_watching(machine.agent)
    azure.begin(event)
    azure.is_down = False
    until(lambda: machine.finished() == ["work"])


def test_it_does_not_undo_a_terminate_that_passed_before_a_boot(fleet, azure, start_agent, config, stop_watching):
    machine = Machine(start_agent(config()))
    machine.agent.cli("drain", "--kind", "terminate", check=True)
    machine.boot()
    fleet.holder("holder", "--kind", "terminate")
    azure.schedule("Terminate", 800)
    fleet.wait_for("queue", lambda queue: "m" in queue)
    azure.is_down = True
    stop_watching(machine.agent)
    fleet.wait_for("queue", lambda queue: "m" not in queue)
    azure.is_down = False
    fleet.let_finish("holder")
    until(lambda: azure.approved)
    assert set(machine.started()) == {"work"}


def test_one_that_is_put_off_leaves_the_queue_until_it_is_time_again(fleet, azure, start_agent, config):
    holder = fleet.holder("holder")
    machine = Machine(start_agent(config()))
    event = azure.schedule("Redeploy", 600)
    fleet.wait_for("queue", lambda queue: "m" in queue)
    event["NotBefore"] = formatdate(time.time() + 7 * 86400, usegmt=True)
    fleet.wait_for("queue", lambda queue: queue == [])
    holder.cli("undrain", check=True)
    fleet.wait_for_slots()
    assert (machine.started(), azure.approved) == ([], [])
    event["NotBefore"] = formatdate(time.time() + 600, usegmt=True)
    until(lambda: machine.finished() == ["work"])

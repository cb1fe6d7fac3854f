"""`[azure]` against a stand-in for Scheduled Events."""

import pytest

from rig.http import Reply
from rig.scripted import Machine, step
from rig.wait import until
from standins.azure import NAME


@pytest.fixture
def start(start_agent, azure, work):
    def start(keys='interval = "100ms"'):
        return start_agent(f'timeout = "6m"\n[azure]\nmetadata_url = "{azure.url}"\n{keys}\n{work.step}')

    return start


def is_approval(request):
    return request.method == "POST"


@pytest.mark.parametrize(
    ("event", "policy", "kind"),
    [
        ("Terminate", "", "terminate"),
        ("Preempt", "Delete", "terminate"),
        ("Preempt", "Deallocate", "stop"),
        ("Reboot", "", "reboot"),
        ("Redeploy", "", "reboot"),
    ],
)
def test_an_event_drains_as_its_kind_and_is_approved_afterwards(start, azure, work, polled, event, policy, kind):
    azure.compute["evictionPolicy"] = policy
    agent = start()
    scheduled = azure.schedule(event, 200)
    work.wait_for(kind)
    assert 100 < work.seconds_left() <= 200
    polled(azure, "scheduledevents")
    assert not azure.approved

    work.finish()
    assert until(lambda: azure.approved) == [scheduled["EventId"]]
    assert agent.wait_for_state("drained")["instance"] == NAME


def test_a_freeze_another_machines_event_and_a_far_one_drain_nothing(start, azure, polled):
    agent = start()
    azure.schedule("Freeze")
    azure.schedule("Terminate", resources=("web_10",))
    azure.schedule("Redeploy", 7 * 86400)
    polled(azure, "scheduledevents")
    assert not agent.status()["run"]
    assert not azure.approved


def test_a_restart_that_someone_asked_for_does_not_wait_and_approves_nothing_else(start, azure, work, polled):
    work.finish()
    start()
    azure.schedule("Redeploy", 7 * 86400)
    azure.schedule("Freeze")
    restart = azure.schedule("Reboot", 900, source="User")
    until(lambda: azure.approved)
    polled(azure, "scheduledevents")
    assert azure.approved == [restart["EventId"]]


def test_an_event_shared_with_another_machine_is_never_approved_and_can_be_withdrawn(start, azure, work, polled):
    work.finish()
    agent = start()
    azure.schedule("Reboot", resources=("web_0", NAME))
    agent.wait_for_state("drained")
    polled(azure, "scheduledevents")
    azure.events = []
    work.wait_for("reboot", "undone")
    assert not any(map(is_approval, azure.requests))


def test_a_cancelled_event_undoes_the_drain(start, azure, work):
    start()
    azure.schedule("Terminate")
    work.wait_for("terminate")
    azure.events = []
    work.wait_for("terminate", "undone")


@pytest.mark.parametrize(("keys", "approved"), [("", 1), ('on_failure = "hold"', 0)])
def test_the_user_chooses_whether_a_failed_drain_approves(start, azure, work, polled, keys, approved):
    work.finish(1)
    agent = start(f'interval = "100ms"\n{keys}')
    azure.schedule("Terminate")
    agent.wait_for_state("failed")
    polled(azure, "scheduledevents", times=10)
    until(lambda: len(azure.approved) == approved)


def test_an_event_that_goes_because_it_was_approved_undoes_nothing_even_across_a_crash(start, azure, work, polled):
    work.finish()
    agent = start()
    azure.schedule("Reboot")
    until(lambda: azure.approved)
    agent.kill9()
    azure.events = []
    agent.start()
    polled(azure, "scheduledevents")
    assert agent.status()["run"]["state"] == "drained"
    assert work.history() == ["reboot"]


def test_a_reboot_that_turns_out_to_be_a_freeze_rejoins(start, azure, work):
    work.finish()
    start('interval = "100ms"\nrejoin_after = "1s"')
    azure.schedule("Reboot")
    until(lambda: azure.approved)
    azure.events = []
    work.wait_for("reboot", "undone")


def test_a_reboot_still_listed_when_the_machine_is_back_drains_nothing(start, azure, work, polled):
    azure.begin(azure.schedule("Reboot"))
    agent = start()
    polled(azure, "scheduledevents")
    assert not agent.status()["run"]

    azure.events = [*azure.events, {**azure.events[0], "EventId": "hardware-failure"}]
    work.wait_for("reboot")
    assert work.seconds_left() <= 30


def test_a_refused_approval_is_shown_and_resumes_after_a_crash(start, azure, work, condition):
    work.finish()
    azure.inject(Reply(500), times=None, when=is_approval)
    agent = start()
    azure.schedule("Terminate")
    condition(agent, "azure approval", ok=False)
    agent.kill9()
    azure.heal()
    agent.start()
    until(lambda: azure.approved)
    assert work.history() == ["terminate"]


def test_the_default_pace_keeps_to_the_rate_limit(start, azure, work, polled):
    azure.rate_limit = 5
    work.finish()
    start("")
    azure.schedule("Terminate")
    until(lambda: azure.approved)
    polled(azure, "scheduledevents", times=2)
    assert azure.throttled == 0


def test_an_event_that_no_longer_names_another_machine_is_approved_only_after_a_check(start_agent, azure):
    table = f'[azure]\nmetadata_url = "{azure.url}"\ninterval = "100ms"\n'
    machine = Machine(start_agent(table + step("work", check=True)))
    event = azure.schedule("Reboot", 600, resources=("web_0", NAME))
    machine.agent.wait_for_state("drained")
    machine.revert("work")
    machine.block("work")
    event["Resources"] = [NAME]
    until(lambda: machine.started() == ["work", "work"])
    polls = len(azure.requests)
    until(lambda: len(azure.requests) > polls + 5)
    assert not azure.approved
    machine.unblock("work")
    until(lambda: azure.approved)

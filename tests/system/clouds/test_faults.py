"""Every watcher outlasts a broken metadata service, says so once, and neither drains nor undoes because of it."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

from rig.http import DROP, HANG, Reply, Server
from rig.wait import until

FAULTS = [
    (Reply(503, "try later"), "503"),
    (Reply(200, "<html><body>Proxy error: Terminated TRUE</body></html>"), "unexpected reply"),
    (Reply(200, b"[" * (2 << 20)), "larger than the limit"),
    (Reply.json([{"State": "active"}, 1, 2, 3, 4]), "unexpected reply"),
    (DROP, "cannot reach"),
    (HANG, "did not answer in time"),
]


@dataclass
class Cloud:
    table: str
    server: Server
    part: str
    path: str
    give_notice: Callable[[], object]

    def config(self, steps: str) -> str:
        return f'[{self.table}]\nmetadata_url = "{self.server.url}"\ninterval = "20ms"\n{steps}'

    def fail(self, outcome) -> None:
        self.server.heal()
        self.server.inject(outcome, times=None, when=lambda request: self.path in request.path)


@pytest.fixture(params=["aws", "azure", "gcp"])
def cloud(request) -> Cloud:
    """Each with a notice that could be withdrawn."""
    server = request.getfixturevalue({"aws": "imds", "azure": "azure", "gcp": "gce"}[request.param])
    if request.param == "gcp":
        server.longest_wait = 0.05
    part, path, give_notice = {
        "aws": ("maintenance", "maintenance", lambda: server.schedule("instance-stop", 600)),
        "azure": ("events", "scheduledevents", lambda: server.schedule("Reboot", 600)),
        "gcp": ("maintenance", "maintenance", lambda: server.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")),
    }[request.param]
    return Cloud(request.param, server, f"{request.param} {part}", path, give_notice)


def test_a_watcher_outlasts_every_fault(cloud, start_agent, work, condition, polled):
    agent = start_agent(cloud.config(work.step))
    for outcome, saying in FAULTS:
        condition(agent, cloud.part)
        cloud.fail(outcome)
        condition(agent, cloud.part, ok=False, saying=saying)
        cloud.server.heal()
    condition(agent, cloud.part)
    assert not agent.status()["run"]

    cloud.give_notice()
    until(work.history)
    cloud.fail(Reply(503, "still down"))
    polled(cloud.server, cloud.path, times=4)
    assert agent.status()["run"]["state"] == "draining"
    assert agent.log().count("still down") == 1


def test_metadata_calls_bypass_a_proxy(cloud, start_agent, work, cleanup):
    proxy = cleanup.enter_context(Server())
    # The same loopback, under a name that is not exempt merely for being local.
    config = cloud.config(work.step).replace("127.0.0.1", "[::ffff:127.0.0.1]")
    start_agent(config, env=dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], proxy.url))
    cloud.give_notice()
    until(work.history)
    assert not proxy.requests


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("aws", 'hook = ""', "must name a lifecycle hook"),
        ("aws", 'endpoint_url = "ftp://127.0.0.1"', "http://"),
        ("azure", "interval = 0", "more than zero"),
        ("gcp", 'on_failure = "continue"', "release"),
    ],
)
def test_a_bad_value_is_refused(lameduck, table, keys, message):
    done = lameduck.run("check", "-c", lameduck.config(f'[{table}]\nmetadata_url = "http://127.0.0.1:1"\n{keys}'))
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("cloud", ["aws", "azure"], indirect=True)
@pytest.mark.parametrize("fault", [{"NotBefore": ""}, {"Resources": 7, "State": 7}], ids=["time", "shape"])
def test_an_unreadable_event_hides_no_other_and_withdraws_nothing(cloud, fault, start_agent, work, condition, polled):
    def show(*events):
        if cloud.table == "aws":
            cloud.server.items["events/maintenance/scheduled"] = list(events)
        else:
            cloud.server.events = list(events)

    good = cloud.give_notice()
    neighbour = good | fault | {"EventId": "other", "Code": "system-reboot"}
    show(neighbour, good)
    agent = start_agent(cloud.config(work.step))
    until(work.history)
    condition(agent, f"{cloud.table} unreadable event", ok=False)

    show(neighbour, good | fault)
    polled(cloud.server, cloud.path)
    agent.restart()
    polled(cloud.server, cloud.path)
    assert agent.status()["run"]["state"] == "draining" and "undone" not in work.history()
    show(neighbour)
    agent.wait_for_state("restored")


def test_retry_after_does_not_put_off_a_notice(imds, start_agent, work):
    imds.inject(Reply(503, "busy", {"Retry-After": "3600"}), when=lambda request: "spot" in request.path)
    imds.interrupt()
    start_agent(f'[aws]\nmetadata_url = "{imds.url}"\n{work.step}')
    # Other calls follow the header for a minute.
    until(work.history, timeout=50)

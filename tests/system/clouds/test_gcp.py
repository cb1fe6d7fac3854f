"""`[gcp]` against a stand-in for the metadata server."""

import json

import pytest

from rig.wait import until
from standins.gcp import NAME


@pytest.fixture
def start(start_agent, gce, work):
    def start(keys=""):
        return start_agent(f'[gcp]\nmetadata_url = "{gce.url}"\ninterval = "100ms"\n{keys}\n{work.step}')

    return start


def waits_on(key):
    return lambda request: request.path.endswith(key) and "last_etag" in request.query


@pytest.mark.parametrize(("target", "kind"), [("DELETED", "terminate"), ("STOPPED", "stop")])
def test_a_graceful_shutdown_gives_its_kind_and_deadline(start, gce, work, target, kind):
    agent = start()
    gce.shut_down(target, seconds=200)
    work.wait_for(kind)
    assert 100 < work.seconds_left() <= 200
    until(lambda: agent.status()["run"]["instance"] == NAME, interval=0.2)


def test_a_graceful_shutdown_that_is_cut_short_shortens_the_run(start, gce, work):
    agent = start()
    gce.shut_down()
    work.wait_for("terminate")
    gce.shut_down(state="STOPPING")
    until(lambda: agent.status()["run"]["seconds_left"] <= 30, interval=0.2)


def test_a_preemption_is_heard_by_long_poll(start, gce, work):
    start()
    gce.wait_for_request(waits_on("preempted"))
    gce.set("preempted", "TRUE")
    work.wait_for("stop")
    assert work.seconds_left() <= 30


def test_a_migration_an_idle_state_and_an_old_shutdown_drain_nothing(start, gce, polled):
    gce.longest_wait = 0.1
    gce.set("maintenance-event", "MIGRATE_ON_HOST_MAINTENANCE")
    gce.set("shutdown-details/", {"stopState": "UNSPECIFIED"})
    agent = start()
    gce.wait_for_request(waits_on("maintenance-event"))
    gce.wait_for_request(waits_on("shutdown-details/"))
    gce.set("shutdown-details/", {"stopState": "PENDING_STOP", "requestTimestamp": "2019-01-01T00:00:00Z"})
    polled(gce, "shutdown-details", times=2)
    assert not agent.status()["run"]


def test_terminating_maintenance_drains_and_is_undone_when_called_off(start, gce, work):
    start()
    gce.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    work.wait_for("stop")
    gce.set("maintenance-event", "NONE")
    work.wait_for("stop", "undone")


def test_maintenance_with_a_known_notice_waits_unless_its_start_was_missed(start, gce, work, condition):
    agent = start('maintenance_notice = "7d"')
    condition(agent, "gcp maintenance", saying="no notice")
    gce.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    condition(agent, "gcp maintenance", saying="stop")
    assert not agent.status()["run"]
    agent.restart()
    condition(agent, "gcp maintenance", saying="stop")
    assert not agent.status()["run"]

    gce.set("maintenance-event", "NONE")
    condition(agent, "gcp maintenance", saying="no notice")
    agent.stop()
    gce.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
    agent.start()
    work.wait_for("stop")


def test_guest_attributes_show_the_verdict_and_keep_to_the_rate_limit(start_agent, gce):
    steps = "".join(f'[[step]]\nname = "s{number}"\nrun = "echo {number}; sleep 0.1"\n' for number in range(25))
    start_agent(f'[gcp]\nmetadata_url = "{gce.url}"\npreemption_notice = "10m"\n{steps}')
    gce.set("preempted", "TRUE")
    until(lambda: gce.reported_state() == "drained", timeout=120)
    assert gce.throttled == 0


@pytest.mark.slow
def test_a_write_that_had_to_wait_for_the_rate_limit_tells_of_the_present(start, gce, work):
    agent = start()
    for number in range(7):
        until(lambda count=number + 2: len(gce.writes) >= count)
        probe = {"v": 1, "id": f"p{number}", "at": "2030-01-01T12:00:00Z", "do": "probe", "kind": "stop"}
        gce.set("attributes/lameduck-request", json.dumps(probe))
    until(lambda: len(gce.writes) >= 9)
    work.finish()
    agent.cli("drain", check=True)
    agent.cli("undrain", check=True)
    agent.wait_for_state("restored")
    before = len(gce.requests)
    puts = until(lambda: [request.body for request in gce.requests[before:] if request.method == "PUT"], timeout=120)
    assert b'"state":"restored"' in puts[0] and gce.throttled == 0


def test_a_real_guest_drains_and_powers_off_to_end_a_graceful_shutdown(guest, gce):
    guest.install_lameduck(f"""
        [gcp]
        metadata_url = "http://{guest.forward(gce.port)}"
        on_failure = "hold"
        [[step]]
        name = "mark"
        run = "test -e /root/ready && echo $LAMEDUCK_TRIGGER $LAMEDUCK_KIND >/dev/ttyS1"
    """)

    gce.shut_down(seconds=3600)
    until(lambda: gce.reported_state() == "failed", timeout=120)
    assert guest.run("systemctl is-system-running", check=False).stdout.strip() != "stopping"

    guest.spawn("touch /root/ready; lameduck drain --no-wait")
    guest.wait_off()
    guest.evidence.wait_for("gcp")
    assert guest.evidence.texts() == ["gcp terminate"]
    assert gce.reported_state() == "drained"

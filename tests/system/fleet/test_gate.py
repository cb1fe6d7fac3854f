"""`lameduck gate etcd` and `lameduck gate consul`, against real agents."""

import json
import re
import signal
import time
from datetime import UTC, datetime

import pytest

from rig.process import free_port
from rig.relay import Relay
from rig.wait import until


def gate(fleet, name, *args):
    place = ["--address", ",".join(fleet.urls), "--group", fleet.group, "--name", name]
    return fleet.lameduck.spawn("gate", fleet.product, *place, *args)


def gate_status(fleet, name):
    status = gate(fleet, name, "--status")
    status.wait()
    return status.stdout()


def gives_up(fleet, name, text, *args):
    """No gate passes, and one says `text`. On a busy machine its time may be up before it has a reason."""

    def attempt():
        hasty = gate(fleet, name, "--ack-timeout", "1s", *args)
        assert hasty.wait() == 3
        return text in hasty.log()

    until(attempt, what=f"a gate to say {text!r}")


def test_gates_take_turns_and_hear_of_drained_only_after_the_release(fleet):
    fleet.agent("a")
    fleet.agent("b")
    first = gate(fleet, "a")
    until(fleet.started)
    second = gate(fleet, "b")
    second.wait_for_log("waiting: slot held by a since")

    fleet.let_finish("a")
    assert first.wait() == 0
    assert "a" not in fleet.holders()
    second.wait_for_log("draining: work")
    fleet.let_finish("b")
    assert second.wait() == 0
    assert fleet.marks() == [("start", "a"), ("end", "a"), ("start", "b"), ("end", "b")]
    assert [key for key in fleet.stored() if key.endswith("/request") or key.startswith("slots/")] == []
    status = gate(fleet, "a", "--status")
    assert status.wait() == 0 and "drained" in status.stdout()


def test_a_failure_names_the_step_and_a_second_gate_resumes(fleet):
    fleet.agent("a")
    fleet.make_fail("a")
    failed = gate(fleet, "a")
    assert failed.wait() == 1 and "work" in failed.log() and "the disk is on fire" in failed.log()
    assert fleet.holders() == ["a"]
    (fleet.directory / "fail-a").unlink()
    assert gate(fleet, "a").wait() == 0
    assert fleet.holders() == []


def test_cancel_restores_the_machine_and_frees_its_slot(fleet):
    agent = fleet.agent("a")
    interrupted = gate(fleet, "a")
    until(fleet.started)
    interrupted.signal(signal.SIGINT)
    assert interrupted.wait() == 3
    assert gate(fleet, "a", "--cancel").wait() == 0
    assert agent.status()["run"]["state"] == "restored"
    fleet.wait_for("holders", lambda holders: holders == [])


def test_teardown_does_not_wait_for_a_slot(fleet):
    fleet.holder("stuck")
    fleet.agent("a")
    fleet.let_finish("a")
    assert gate(fleet, "a", "--teardown").wait() == 0
    assert fleet.holders() == ["stuck"]


def test_a_probe_drains_nothing_and_takes_the_products_variables(fleet):
    agent = fleet.agent("a")
    env = {"ETCDCTL_ENDPOINTS": ",".join(fleet.urls), "CONSUL_HTTP_ADDR": fleet.urls[0], "LAMEDUCK_ADDRESS": ""}
    env |= {"LAMEDUCK_GROUP": fleet.group, "LAMEDUCK_NAME": "a"}
    probe = fleet.lameduck.run("gate", fleet.product, "--probe", "--json", env=env, check=True)
    assert json.loads(probe.stdout)["answer"]["facts"]["steps"] == 1
    assert agent.status()["run"] is None


def test_nothing_from_before_counts(fleet):
    """Neither a `drained` that was left in the store, nor a request that was left there."""
    agent = fleet.agent("a")
    fleet.let_finish()
    assert gate(fleet, "a").wait() == 0
    agent.kill9()
    gives_up(fleet, "a", "lameduck fleet status")

    request = {"v": 1, "id": "old", "at": "2020-01-01T00:00:00Z", "do": "drain", "kind": "terminate"}
    fleet.put("mail/b/request", json.dumps(request))
    successor = fleet.agent("b")
    successor.process.wait_for_log("ignored request old")
    assert successor.status()["run"] is None


def namesakes(fleet):
    agents = [fleet.agent("db"), fleet.agent("db")]
    fleet.wait_for_member("db", None)
    until(lambda: sum("/machines/" in key for key in fleet.stored()) == 2, what="both to report")
    return agents


def test_two_machines_with_one_name_are_refused_before_either_drains(fleet):
    agents = namesakes(fleet)
    for args in [(), ("--probe",)]:
        refused = gate(fleet, "db", *args)
        assert refused.wait() == 3 and "two running machines are named db" in refused.log()
    assert [agent.status()["run"] for agent in agents] == [None, None]
    assert "mail/db/request" not in fleet.stored()


def test_a_namesake_that_starts_during_the_drain_ends_the_gate(fleet):
    fleet.agent("db")
    waiting = gate(fleet, "db")
    until(fleet.started)
    successor = fleet.agent("db")
    assert waiting.wait() == 3 and "two running machines are named db" in waiting.log()
    assert successor.status()["run"] is None


@pytest.mark.parametrize("kept_in", ["store", "store, by a gate with an id", "state"])
def test_a_gate_that_knows_its_machine_asks_another_only_when_told_that_it_is_the_same(fleet, tmp_path, kept_in):
    old = fleet.agent("db")
    probe = ("--probe", "--server-id", "old", *(("--gate-id", "first") if kept_in.endswith("id") else ()))
    assert gate(fleet, "db", *probe, "--save-place", tmp_path / "place").wait() == 0
    known = ("--server-id", "old") if kept_in != "state" else ("--seen-in", (tmp_path / "place").read_text())
    old.kill9()
    new = fleet.agent("db")
    fleet.let_finish()
    # This gate removes the dead machine's key, so the next finds only the new one's.
    until(lambda: sum("/machines/" in key for key in fleet.stored()) == 2, what="both to report")
    assert gate(fleet, "db", "--probe", "--server-id", "new").wait() == 0

    refused = gate(fleet, "db", *known, "--if-silent", "proceed")
    assert refused.wait() == 3 and new.status()["run"] is None
    new_id = re.search(r"LAMEDUCK_SAME_MACHINE=(\w+)", refused.log())[1]
    assert gate(fleet, "db", *known, "--same-machine", new_id).wait() == 0
    assert fleet.started() == ["db"]


def test_a_namesake_that_the_store_has_forgotten_refuses_the_old_machines_gate(fleet, tmp_path):
    old = fleet.agent("db")
    assert gate(fleet, "db", "--probe", "--server-id", "old").wait() == 0
    old.stop()
    fleet.store.save_snapshot(tmp_path / "snapshot")
    new = fleet.agent("db")
    until(lambda: sum("/machines/" in key for key in fleet.stored()) == 2, what="both to report")
    fleet.store.restore_snapshot(tmp_path / "snapshot")

    # The first post after the outage is only challenged.
    for _ in range(2):
        refused = gate(fleet, "db", "--server-id", "old")
        assert refused.wait() == 3 and "another machine has the name" in refused.log()
    request = {"v": 1, "id": "late", "at": datetime.now(UTC).isoformat(), "do": "drain", "for": "0123456789ab"}
    fleet.put("mail/db/request", json.dumps(request))
    new.process.wait_for_log("refused request late: the request is for another machine")
    assert new.status()["run"] is None


def test_a_link_that_has_stalled_is_not_taken_for_a_silent_agent(etcd, fleet_on, cleanup):
    fleet, relay = fleet_on(etcd), cleanup.enter_context(Relay(etcd.port))
    agent = fleet.agent("a")
    agent.process.wait_for_log("watching for a gate's request")
    agent.process.signal(signal.SIGSTOP)
    fleet.urls = [relay.url]
    waiting = gate(fleet, "a", "--ack-timeout", "10s", "--if-silent", "proceed")
    until(lambda: "mail/a/request" in fleet.stored())
    time.sleep(1)
    relay.stall()
    agent.process.signal(signal.SIGCONT)
    until(fleet.started)
    assert waiting.wait(120) == 3 and "did not answer in time" in waiting.log()


def test_a_dead_machines_name_is_free(consul, fleet_on):
    fleet = fleet_on(consul)
    namesakes(fleet)[0].kill9()
    fleet.let_finish()
    assert gate(fleet, "db").wait() == 0
    until(lambda: gate(fleet, "db", "--probe").wait() == 0 and sum("/machines/" in key for key in fleet.stored()) == 1)


def test_a_machine_may_take_no_requests(fleet):
    agent = fleet.agent("a", keys="requests = false")
    fleet.wait_for_member("a", None)
    gives_up(fleet, "a", "`requests = false`")
    assert agent.status()["run"] is None


def test_an_unreachable_store_lets_no_machine_through(fleet):
    fleet.urls = [f"http://127.0.0.1:{free_port()}"]
    gives_up(fleet, "a", "cannot reach", "--if-silent", "proceed")


def test_a_gate_outlasts_the_etcd_members_that_it_and_the_agent_use(etcd, fleet_on):
    fleet = fleet_on(etcd)
    fleet.agent("a")
    waiting = gate(fleet, "a")
    until(fleet.started)
    for member in etcd.members:
        member.kill()
        member.start()
        etcd.wait_ready()
    fleet.let_finish()
    assert waiting.wait() == 0


def test_a_gate_hears_drained_under_the_name_that_it_asked_for(etcd, fleet_on):
    fleet = fleet_on(etcd)
    agent = fleet.agent("a")
    waiting = gate(fleet, "a")
    until(fleet.started)
    fleet.reload(agent, 'name = "a"', 'name = "b"')
    fleet.let_finish()
    assert waiting.wait() == 0
    fleet.wait_for_member("b", "drained")
    assert fleet.holders() == []


def test_a_gate_whose_request_others_overwrite_does_not_take_the_agent_for_silent(fleet):
    fleet.agent("db")
    assert gate(fleet, "db", "--probe", "--server-id", "s").wait() == 0
    gates = [gate(fleet, "db", "--server-id", "s", "--if-silent", "proceed", "--ack-timeout", "4s") for _ in range(6)]
    until(fleet.started)
    time.sleep(6)
    assert all(it.running or it.wait() == 3 for it in gates)


@pytest.mark.parametrize("outage", [Relay.cut, Relay.stall])
def test_a_drained_from_during_the_gates_outage_passes_only_if_the_agent_confirms_it(fleet, outage):
    with Relay(fleet.store.port) as gates_path, Relay(fleet.store.port) as agents_path:
        a = fleet.agent("a", urls=[agents_path.url])
        place = ["--address", gates_path.url, "--group", fleet.group, "--name", "a"]
        waiting = fleet.lameduck.spawn("gate", fleet.product, *place, "--ack-timeout", "8s")
        waiting.wait_for_log("draining: work")
        outage(gates_path)
        fleet.let_finish()
        until(lambda: "drained" in gate_status(fleet, "a"))
        agents_path.cut()
        a.cli("undrain", check=True)
        waiting.wait_for_log("will try again", timeout=60)
        time.sleep(4)
        gates_path.heal()
        assert waiting.wait() == 3
        assert "has not answered since" in waiting.log()


@pytest.mark.parametrize("kind", ["stop", "terminate"])
def test_work_that_came_undone_in_an_outage_is_done_again_before_the_gate_passes(fleet, cleanup, tmp_path, kind):
    relay, out = cleanup.enter_context(Relay(fleet.store.port)), tmp_path / "out"
    fleet.agent("a", urls=[relay.url], steps=f'[[step]]\nname = "out"\nrun = "touch {out}"\ncheck = "test -e {out}"')
    asker = gate(fleet, "a", "--kind", kind)
    asker.wait_for_log("draining: work")
    relay.cut()
    fleet.let_finish()
    until(out.exists)
    out.unlink()
    time.sleep(22)
    relay.heal()
    assert asker.wait() == 0 and out.exists()


def test_a_terminate_that_ran_out_of_time_while_it_gave_up_its_slot_takes_that_back(fleet, cleanup):
    relay = cleanup.enter_context(Relay(fleet.store.port))
    a = fleet.agent("a", top='timeout = "10s"', urls=[relay.url])
    asker = gate(fleet, "a")
    fleet.wait_for_start("a")
    relay.cut()
    fleet.let_finish("a")
    until(lambda: a.status()["run"]["steps"][0]["state"] == "done")
    a.stop()
    time.sleep(10)
    relay.heal()
    a.start()
    assert asker.wait() == 1
    time.sleep(2)
    assert fleet.slots() == ["a"]


def test_work_that_is_done_again_after_a_late_release_waits_for_a_slot(fleet, cleanup, tmp_path):
    relay, out = cleanup.enter_context(Relay(fleet.store.port)), tmp_path / "out"
    steps = f'[[step]]\nname = "out"\nrun = "touch {out}"\ncheck = "sleep 2; test -e {out}"'
    a = fleet.agent("a", urls=[relay.url], steps=steps)
    a.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    fleet.wait_for_start("a")
    fleet.waiter("b")
    relay.cut()
    fleet.let_finish("a")
    until(out.exists)
    out.unlink()
    time.sleep(17)
    relay.heal()
    fleet.wait_for_start("b")
    a.wait_for_state("waiting")
    assert fleet.slots() == ["b"] and not out.exists()

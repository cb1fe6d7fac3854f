"""Who gets a slot, and when it is given back, on three etcd members and on Consul."""

import itertools
import json
import re
import signal
import time
from datetime import datetime

import pytest

from rig.wait import until

# The seconds of its `timeout` that a run keeps for the last report.
MARGIN = 5


def start_fifty(fleet):
    """Returns once three are in their step, and all the rest wait."""
    runs = [fleet.run(f"m{number}", slots=3) for number in range(50)]
    fleet.wait_for("queue", lambda queue: len(queue) == 47)
    until(lambda: len(fleet.started()) == 3, what="three steps to start")
    return runs


def assert_three_at_most(fleet, runs):
    assert [run.wait(200) for run in runs] == [0] * 50
    down = list(itertools.accumulate(1 if event == "start" else -1 for event, _ in fleet.marks()))
    assert (len(down), max(down), down[-1]) == (100, 3, 0)
    assert (fleet.holders(), fleet.status()["queue"]) == ([], [])


def test_fifty_drains_share_three_slots(fleet):
    runs = start_fifty(fleet)
    fleet.let_finish()
    assert_three_at_most(fleet, runs)


def test_fifty_drains_outlast_the_etcd_leader(etcd, fleet_on):
    fleet = fleet_on(etcd)
    runs = start_fifty(fleet)

    def roll_past(count):
        """Lets that many finish, and returns with the last hand-overs under way."""

        def passed():
            for name in fleet.started()[:count]:
                fleet.let_finish(name)
            return len(fleet.started()) > count

        until(passed, timeout=120, what=f"{count} drains", interval=0.01)

    for count in (8, 28):
        leader = etcd.leader()
        roll_past(count)
        leader.kill()
        roll_past(count + 8)
        leader.start()
        roll_past(count + 16)
        etcd.wait_ready()
    fleet.let_finish()
    assert_three_at_most(fleet, runs)


def test_first_come_first_served_even_across_a_crash(fleet):
    fleet.holder("first", "--kind", "terminate")
    waiters = {name: fleet.waiter(name) for name in ("web-10", "web-2", "web-1")}
    report = fleet.wait_for_detail(waiters["web-1"], "behind web-2 in a queue of 3")
    since = fleet.status()["holders"][0]["since"][:19]
    assert report["state"] == "waiting"
    assert f"slot held by first since {since}Z" in report["detail"]

    waiters["web-10"].kill9()
    waiters["web-10"].start()
    fleet.let_finish()
    waiters["web-1"].wait_for_state("drained")
    assert fleet.started() == ["first", "web-10", "web-2", "web-1"]


def test_a_failed_holder_stops_the_roll_until_it_is_released(fleet):
    fleet.make_fail("bad")
    fleet.holder("bad", "--kind", "terminate").wait_for_state("failed")
    waiter = fleet.waiter("next")
    assert fleet.wait_for_detail(waiter, "slot held by bad since")["state"] == "waiting"
    fleet.wait_for_member("bad", "failed")
    fleet.wait_for_member("next", "waiting")
    heading, _, titles, bad, following = fleet.answer("status").stdout.splitlines()
    assert heading == f"{fleet.group}: 2 members, 1 of 1 slots held, 1 waiting, 2 not protected"
    assert " ".join(titles.split()) == "NAME STATE KIND AGENT PROTECTED VERSION CONFIG LAST SLOT SEEN STEP DETAIL"
    assert bad.split()[:3] == ["bad", "failed", "terminate"]
    assert bad[titles.index("SLOT") :].startswith("held")
    assert "work" in bad and "the disk is on fire" in bad
    assert "#1 in line" in following

    typo = fleet.answer("release", "ba")
    assert (typo.returncode, fleet.started()) == (1, ["bad"])
    assert "no member ba; its slots are held by bad" in typo.stderr
    assert "released the slot of bad" in fleet.answer("release", "bad").stdout
    fleet.let_finish()
    waiter.wait_for_state("drained")
    again = fleet.answer("release", "bad")
    assert (again.returncode, again.stdout) == (0, "bad holds no slot; they are held by nobody\n")


def test_a_killed_waiter_leaves_the_queue_but_a_killed_holder_keeps_its_slot(fleet):
    holder, dead, alive = fleet.holder("holder"), fleet.waiter("dead"), fleet.waiter("alive")
    place = next(value for key, value in fleet.stored().items() if key.startswith("queue/alive/"))
    holder.kill9()
    dead.kill9()
    fleet.wait_for("queue", lambda queue: queue == ["alive"])
    first = re.compile(r"slot held by holder since \S+")
    until(lambda: first.fullmatch(alive.status()["run"]["detail"]), what="it to be first", interval=0.2)
    assert place in fleet.stored().values()

    fleet.let_finish("alive")
    assert fleet.answer("release", "holder").returncode == 0
    alive.wait_for_state("drained")
    assert fleet.started() == ["holder", "alive"]


def test_a_waiter_that_has_lost_its_place_unawares_cannot_take_a_slot(fleet):
    fleet.holder("holder")
    unaware = fleet.waiter("unaware")
    fleet.wait_for_detail(unaware, "slot held by holder")
    fleet.delete(next(key for key in fleet.stored() if key.startswith("queue/")))
    rightful = fleet.waiter("rightful")
    rightful.process.signal(signal.SIGSTOP)
    fleet.answer("release", "holder")
    time.sleep(3)
    assert fleet.started() == ["holder"]
    rightful.process.signal(signal.SIGCONT)
    fleet.let_finish()
    unaware.wait_for_state("drained")
    assert fleet.started() == ["holder", "rightful", "unaware"]


def test_a_stopped_machine_holds_its_slot_until_the_undo_has_finished(fleet):
    undo = f"undo = 'touch {fleet.directory}/undoing; until [ -e {fleet.directory}/undone ]; do sleep 0.1; done'"
    fleet.let_finish()
    agent = fleet.holder("a", steps=undo)
    agent.wait_for_state("drained")
    undrain = agent.spawn("undrain")
    until((fleet.directory / "undoing").exists)
    assert fleet.holders() == ["a"]
    (fleet.directory / "undone").touch()
    assert undrain.wait() == 0
    fleet.wait_for("holders", lambda holders: holders == [])


def test_a_failed_run_keeps_its_slot_and_takes_it_up_again(fleet):
    fleet.make_fail("a")
    assert fleet.run("a").wait() == 1
    fleet.waiter("b")
    (fleet.directory / "fail-a").unlink()
    assert fleet.run("a").wait() == 0
    fleet.wait_for_start("b")
    assert fleet.started() == ["a", "a", "b"]


def test_waiting_has_its_own_limit_and_spends_none_of_the_timeout(fleet):
    fleet.holder("holder")
    patient = fleet.waiter("patient", top='timeout = "10m"')

    def times_out():
        hasty = fleet.run("hasty", keys='wait_timeout = "1s"')
        assert hasty.wait() != 0
        report = json.loads(hasty.stdout())
        assert report["state"] == "timed_out"
        return "slot held by holder" in report["detail"]

    until(times_out, what="a run that learns who holds the slot before its time is up")
    fleet.wait_for("queue", lambda queue: queue == ["patient"])
    waited = patient.status()["run"]["seconds"]
    fleet.answer("release", "holder")
    report = patient.wait_for_state("draining")
    assert report["seconds"] + report["seconds_left"] > waited + 600 - MARGIN - 0.1


def test_a_waiter_that_is_called_off_leaves_the_queue(fleet):
    fleet.holder("holder")
    agent, run = fleet.waiter("agent"), fleet.run("run")
    fleet.wait_for("queue", lambda queue: queue == ["agent", "run"])
    run.signal(signal.SIGINT)
    assert run.wait() != 0

    def queue_without_lapses():
        fleet.renew_tickets()
        return fleet.status()["queue"]

    until(lambda: queue_without_lapses() == ["agent"])
    agent.cli("undrain", check=True)
    until(lambda: queue_without_lapses() == [])
    assert fleet.holders() == ["holder"]


def test_a_machine_that_goes_regardless_does_not_wait_but_counts(fleet):
    fleet.holder("holder")
    waiter = fleet.waiter("waiter")
    spot = fleet.run("spot", "--deadline", "5m")
    fleet.wait_for("holders", lambda holders: len(holders) == 2)
    fleet.make_fail("spot")
    assert spot.wait() == 1
    assert [(holder["name"], holder["forced"]) for holder in fleet.status()["holders"]] == [
        ("holder", False),
        ("spot", True),
    ]
    fleet.answer("release", "holder")
    fleet.wait_for_detail(waiter, "slot held by spot since")
    assert "waiter" not in fleet.started()


def test_members_that_disagree_on_the_limit_get_an_error(fleet):
    fleet.holder("careful", slots=1)
    bold = fleet.run("bold", slots=5)
    assert bold.wait() == 1
    assert "careful has slots = 1 and this machine has slots = 5" in json.loads(bold.stdout())["detail"]
    assert fleet.started() == ["careful"]
    fleet.wait_for("queue", lambda queue: queue == [])
    fleet.wait_for("limits", lambda limits: limits == [1, 5])
    status = fleet.answer("status")
    assert status.returncode == 1 and "slots = 1 on careful; slots = 5 on bold" in status.stderr


def test_a_slot_expires_if_its_holder_said_so(fleet):
    fleet.make_fail("a")
    assert fleet.run("a", keys='expire_after = "3s"').wait() == 1
    expires = next(json.loads(value) for key, value in fleet.stored().items() if key.startswith("slots/"))["expires"]
    fleet.holder("b")
    (holder,) = fleet.status()["holders"]
    assert holder["name"] == "b" and datetime.fromisoformat(holder["since"]) >= datetime.fromisoformat(expires)


def test_two_machines_with_one_name_count_as_two(fleet):
    fleet.holder("localhost")
    twin = fleet.waiter("localhost")
    assert fleet.wait_for_detail(twin, "slot held by localhost")["state"] == "waiting"


def test_a_slot_that_cannot_be_read_is_not_free(fleet):
    fleet.put("slots/old/1", "<html>")
    waiter = fleet.agent("a")
    waiter.cli("drain", "--no-wait", check=True)
    assert fleet.wait_for_detail(waiter, "free it with `lameduck fleet release old`")["state"] == "waiting"
    assert fleet.answer("release", "old").returncode == 0
    waiter.wait_for_state("draining")


def test_records_of_machines_that_are_gone_do_not_pile_up(fleet):
    short = 'forget_after = "3s"'
    fleet.let_finish("gone")
    gone = fleet.holder("gone", "--kind", "terminate", keys=short)
    fleet.wait_for_member("gone", "drained")
    stuck = fleet.holder("stuck", keys=short)
    fleet.agent("gone-not", keys=short)
    # More keys than one of Consul's transactions can delete.
    place = ["--address", fleet.urls[0], "--group", fleet.group, "--name", "gone"]
    for number in range(66):
        fleet.lameduck.run("gate", fleet.product, *place, "--probe", "--server-id", str(number), check=True)
    gone.kill9()
    stuck.kill9()

    def about():
        kept = ("mail/gone-not/", "history/")
        return {tuple(key.split("/")[:2]) for key in fleet.stored() if not key.startswith(kept)}

    until(lambda: about() == {("members", "gone-not"), ("slots", "stuck"), ("swept",)}, what="the sweep", interval=0.3)
    _, _, titles, *_, last = fleet.answer("status").stdout.splitlines()
    assert last.split()[:3] == ["stuck", "unknown", "-"]
    assert last[titles.index("SLOT") :].startswith("held")


@pytest.mark.parametrize(("change", "restart"), [("name", False), ("group", True), ("table", True)])
def test_a_slot_is_given_back_where_it_was_taken(etcd, fleet_on, change, restart):
    fleet = fleet_on(etcd)
    fleet.let_finish()
    agent = fleet.holder("a")
    agent.wait_for_state("drained")
    changes = {"name": ('name = "a"', 'name = "b"'), "group": (fleet.group, "other"), "table": (fleet.table("a"), "")}
    fleet.reload(agent, *changes[change])
    if restart:
        agent.restart()
    assert fleet.holders() == ["a"]
    agent.cli("undrain", check=True)
    fleet.wait_for("holders", lambda holders: holders == [])
    until(lambda: "fleet change" not in agent.status()["health"], what="the new table to apply")


def test_a_waiter_whose_table_is_removed_still_gets_its_turn(etcd, fleet_on):
    fleet = fleet_on(etcd)
    fleet.holder("a", "--kind", "terminate")
    waiter = fleet.waiter("b")
    fleet.reload(waiter, fleet.table("b"), "")
    fleet.let_finish()
    waiter.wait_for_state("drained")
    assert fleet.holders() == []

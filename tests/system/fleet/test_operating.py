"""What an operator sees of a group, and how a roll is stopped."""

import json
import signal
import time
from base64 import b64encode
from datetime import UTC, datetime
from urllib.parse import urlparse

from rig import binary
from rig.relay import Relay
from rig.wait import until


def members(fleet):
    return {member["name"]: member for member in fleet.status()["members"]}


def test_status_shows_each_members_health_and_tells_a_dead_agent_from_an_idle_one(fleet):
    # A member writes four times within `forget_after`, and is dead after three silent turns.
    idle, dead = (fleet.agent(name, keys='forget_after = "24s"') for name in ("idle", "dead"))
    fleet.make_fail("idle")
    assert idle.cli("drain").returncode == 1
    idle.cli("undrain", check=True)
    fleet.wait_for_member("idle", "restored")
    shown, own = members(fleet)["idle"], idle.status()
    assert (shown["version"], shown["config"], shown["protected"]) == (own["version"], own["config_digest"], False)
    assert shown["last_result"]["state"] == "failed" and members(fleet)["dead"]["alive"]

    idle.config.write_text(idle.config.read_text() + "\nretries = 1\n")
    idle.process.signal(signal.SIGHUP)
    until(lambda: members(fleet)["idle"]["config"] == idle.status()["config_digest"] != own["config_digest"])

    dead.kill9()
    table = until(lambda: "1 dead" in (table := fleet.answer("status").stdout) and table, interval=0.3)
    rows = {line.split()[0]: line.split() for line in table.splitlines()[2:]}
    assert (rows["dead"][3], rows["idle"][3:5]) == ("dead", ["up", "no"])


def test_all_lists_every_group_and_one_that_does_not_exist_is_an_error(fleet, fleet_on, lameduck):
    similar, missing = fleet_on(fleet.store), fleet_on(fleet.store)
    similar.group = f"{fleet.group}-b"
    for group in (fleet, similar):
        group.agent("web-1")
        group.wait_for_member("web-1", None)
    listed = lameduck.run("fleet", "status", "--all", "--json", f"--{fleet.product}", fleet.urls[0]).stdout
    found = {group["group"]: len(group["members"]) for group in json.loads(listed)}
    assert found[fleet.group] == found[similar.group] == 1

    for command in ("status", "history", "pause", "resume", "cancel"):
        done = missing.answer(command)
        assert done.returncode == 1 and f"has no group {missing.group}" in done.stderr
    assert missing.stored() == {}


def test_a_pause_holds_members_of_any_release_and_lets_a_drain_under_way_end(fleet, start_agent):
    first = fleet.holder("first", "--kind", "terminate", slots=2)
    assert "first holds a slot already" in fleet.answer("pause").stdout
    waiter = fleet.waiter("new", slots=2)
    start_agent(fleet.config("old", slots=2), program=binary.released()).cli("drain", "--no-wait", check=True)
    fleet.wait_for("queue", lambda queue: queue == ["new", "old"])
    fleet.let_finish()
    first.wait_for_state("drained")
    fleet.wait_for_detail(waiter, "the group is paused")
    assert fleet.status()["paused_since"] and fleet.holders() == [] and fleet.started() == ["first"]

    assert fleet.answer("resume").returncode == 0
    until(lambda: sorted(fleet.started()) == ["first", "new", "old"])
    assert fleet.status()["paused_since"] is None


def test_cancel_undoes_the_unfinished_starts_nobody_and_leaves_a_drained_machine(fleet):
    fleet.let_finish("done")
    done = fleet.agent("done")
    done.cli("drain", "--kind", "terminate", check=True)
    unfinished = [fleet.holder("busy"), fleet.waiter("next"), fleet.waiter("last")]
    cancelled = fleet.answer("cancel")
    assert cancelled.returncode == 0 and "called off 3 drains" in cancelled.stdout
    assert [agent.status()["run"]["state"] for agent in (done, *unfinished)] == ["drained"] + ["restored"] * 3
    fleet.wait_for_slots("_paused")
    assert fleet.started() == ["done", "busy"]


def test_history_outlives_the_machines_and_stays_within_its_bound(fleet):
    ended = datetime.now(UTC).isoformat()
    for number in range(1, 521):
        steps = [{"name": "old", "state": "done", "seconds": number}]
        fleet.put(f"history/{number:04}", json.dumps({"name": "long-gone", "ended": ended, "steps": steps}))
    [old] = json.loads(fleet.answer("history", "--json").stdout)["steps"]
    assert (old["done"], old["median_seconds"], old["p95_seconds"]) == (500, 270, 495)

    fleet.make_fail("web-1")
    agent = fleet.agent("web-1")
    until(lambda: sum(key.startswith("history/") for key in fleet.stored()) == 500, what="the first sweep")
    assert agent.cli("drain", "--kind", "terminate").returncode == 1
    (fleet.directory / "fail-web-1").unlink()
    agent.cli("drain", "--kind", "terminate", check=True)
    agent.stop()
    fleet.delete("members/web-1")

    history = json.loads(fleet.answer("history", "web-1", "--json").stdout)
    assert [(it["state"], it["output"]) for it in history["drains"]] == [
        ("drained", []),
        ("failed", ["the disk is on fire"]),
    ]
    [work] = history["steps"]
    assert (work["done"], work["failed"]) == (1, 1) and work["median_seconds"] >= 0.1
    assert "failed: work: the disk is on fire" in fleet.answer("history").stdout


def test_cancel_leaves_a_machine_that_passed_before_its_upgrade(fleet, start_agent):
    fleet.let_finish("old")
    agent = start_agent(fleet.config("old"), program=binary.released())
    agent.cli("drain", check=True)
    agent.stop()
    agent.lameduck.program = None
    agent.start()
    agent.reconfigure(fleet.config("old") + '\n[[step]]\nname = "added"\nrun = "false"\n')
    assert agent.cli("drain").returncode == 1
    until(lambda: "may be being removed" in fleet.answer("cancel").stdout)
    assert agent.status()["run"]["state"] == "failed"


def test_a_slot_that_is_being_taken_as_a_pause_comes_is_not_granted(fleet, cleanup):
    fleet.holder("holder", "--kind", "terminate")
    relay = cleanup.enter_context(Relay(urlparse(fleet.urls[0]).port))
    fleet.waiter("m", urls=[relay.url])
    keys = [f"lameduck/{fleet.group}/{folder}/m/".encode() for folder in ("slots", "queue")]
    # Whole groups of base64, which are the same whatever follows.
    relay.hold(*(b64encode(key[: len(key) // 3 * 3]) if fleet.product == "etcd" else key for key in keys))
    fleet.let_finish("holder")
    until(lambda: relay.is_holding)
    assert fleet.cli("pause").returncode == 0
    relay.heal()
    time.sleep(2)
    assert fleet.started() == ["holder"]
    assert fleet.cli("resume").returncode == 0
    until(lambda: fleet.started() == ["holder", "m"])

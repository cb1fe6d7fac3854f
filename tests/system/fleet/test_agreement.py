"""A store that disagrees with its members: restored from a snapshot, changed by an operator, or ahead of a disk."""

import shutil
import signal
import time
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path

import pytest

from rig.agent import Agent
from rig.http import Reply, Request, Server
from rig.relay import Relay
from rig.servers import call
from rig.servers.consul import Consul
from rig.servers.etcd import Etcd
from rig.wait import until
from system.fleet.conftest import Fleet

# The heartbeat is a quarter of `forget_after`.
QUICK_HEARTBEAT = 'forget_after = "4s"'


@pytest.fixture
def fleet(own_store: tuple[Etcd | Consul, object], fleet_on: Callable[..., Fleet]) -> Fleet:
    return fleet_on(own_store[0])


@pytest.fixture
def snapshot(tmp_path: Path) -> Path:
    return tmp_path / "snapshot"


def drained(fleet: Fleet, name: str, **options: str) -> Agent:
    """An agent that is drained for a stop, and so keeps its slot."""
    fleet.let_finish(name)
    agent = fleet.agent(name, **options)
    agent.cli("drain", check=True)
    return agent


def assert_waits_for(fleet: Fleet, holder: str, agent: Agent) -> None:
    started = fleet.started()
    agent.cli("drain", "--no-wait", check=True)
    fleet.wait_for_detail(agent, f"slot held by {holder} since")
    assert fleet.started() == started


def test_a_machine_that_is_down_writes_its_slot_again_after_a_restore(fleet: Fleet, snapshot: Path) -> None:
    fleet.store.save_snapshot(snapshot)
    a = drained(fleet, "a")
    fleet.store.restore_snapshot(snapshot)
    fleet.wait_for_slots("a")
    assert_waits_for(fleet, "a", fleet.agent("b"))

    a.cli("undrain", check=True)
    fleet.wait_for_start("b")
    assert fleet.slots() == ["b"]


def test_a_waiter_leaves_a_holder_time_to_find_a_restored_store(fleet: Fleet, snapshot: Path) -> None:
    fleet.store.save_snapshot(snapshot)
    with Relay(fleet.store.port) as path:
        fleet.holder("a", urls=[path.url])
        fleet.waiter("b")
        path.cut()
        fleet.store.restore_snapshot(snapshot)
        time.sleep(9)
        path.heal()
        fleet.wait_for_slots("a")
        assert fleet.started() == ["a"]


@pytest.mark.parametrize("waiter", ["restarted", "new"])
def test_so_does_one_that_is_restarted_or_that_queues_after_the_outage(
    fleet: Fleet, snapshot: Path, waiter: str
) -> None:
    fleet.store.save_snapshot(snapshot)
    with Relay(fleet.store.port) as holders_path, Relay(fleet.store.port) as waiters_path:
        fleet.holder("a", urls=[holders_path.url])
        b = fleet.agent("b", urls=[waiters_path.url])
        if waiter == "restarted":
            b.cli("drain", "--no-wait", check=True)
            fleet.wait_for("queue", lambda queue: "b" in queue)
            b.stop()
        holders_path.cut()
        waiters_path.cut()
        fleet.store.restore_snapshot(snapshot)
        time.sleep(2)
        waiters_path.heal()
        if waiter == "restarted":
            b.start()
        else:
            b.cli("drain", "--no-wait", check=True)
        time.sleep(6)
        holders_path.heal()
        fleet.wait_for_slots("a")
        assert fleet.started() == ["a"]


def test_it_does_so_at_its_start_and_past_the_limit(fleet: Fleet, snapshot: Path) -> None:
    fleet.store.save_snapshot(snapshot)
    a = drained(fleet, "a")
    a.stop()
    fleet.store.restore_snapshot(snapshot)
    b = drained(fleet, "b")
    assert fleet.slots() == ["b"]
    a.start()
    fleet.wait_for_slots("a", "b")

    b.cli("undrain", check=True)
    fleet.wait_for_slots("a")
    assert_waits_for(fleet, "a", fleet.agent("c"))


def test_a_lameduck_run_writes_its_slot_again_and_gives_it_back(fleet: Fleet, snapshot: Path) -> None:
    fleet.store.save_snapshot(snapshot)
    run = fleet.run("a")
    fleet.wait_for_start("a")
    fleet.store.restore_snapshot(snapshot)
    fleet.wait_for_slots("a")
    fleet.let_finish()
    assert (run.wait(), fleet.slots()) == (0, [])


def test_an_idle_agent_frees_a_slot_that_a_restore_brought_back(fleet: Fleet, snapshot: Path) -> None:
    a = drained(fleet, "a", keys=QUICK_HEARTBEAT)
    fleet.store.save_snapshot(snapshot)
    a.cli("undrain", check=True)
    fleet.wait_for_slots()
    fleet.store.restore_snapshot(snapshot)
    fleet.holder("b")
    assert fleet.slots() == ["b"] and "freed a fleet slot" in a.log()


def test_a_slot_that_a_restore_brought_back_is_no_way_past_the_queue(fleet: Fleet, snapshot: Path) -> None:
    a = drained(fleet, "a")
    fleet.store.save_snapshot(snapshot)
    a.cli("undrain", check=True)
    fleet.holder("b")
    fleet.store.restore_snapshot(snapshot)
    fleet.wait_for_slots("a", "b")
    assert_waits_for(fleet, "b", a)
    assert (fleet.slots(), fleet.started()) == (["b"], ["a", "b"])


def test_a_boot_that_finds_no_saved_run_frees_the_slot(fleet: Fleet) -> None:
    a = fleet.agent("a")
    a.stop()
    state, runtime = a.lameduck.state_dir, a.lameduck.runtime_dir
    # A file in the place of the state folder refuses every write, as a read-only disk does.
    shutil.rmtree(state)
    state.touch()
    a.start()
    fleet.let_finish("a")
    a.cli("drain", "--kind", "reboot", check=True)
    a.kill9()
    shutil.rmtree(runtime)
    runtime.mkdir(mode=0o700)
    assert_waits_for(fleet, "a", fleet.agent("b"))

    a.start()
    fleet.wait_for_start("b")
    assert (fleet.slots(), a.status()["run"]) == (["b"], None)


def test_an_idle_agent_frees_no_namesakes_slot_and_writes_only_its_record(
    etcd: Etcd, fleet_on: Callable[..., Fleet]
) -> None:
    fleet = fleet_on(etcd)
    fleet.make_fail("a")
    assert fleet.run("a", slots=2).wait() == 1
    failed = fleet.holder("a", slots=2)
    failed.wait_for_state("failed")
    failed.kill9()
    held = {key: value for key, value in fleet.stored().items() if key.startswith("slots/")}
    reads, changes = [], []

    def relay(request: Request) -> Reply:
        changes.extend(request.json().get("success", []))
        reads.append(b64decode(request.json().get("key", "")).decode())
        return Reply.json(call("POST", etcd.url + request.path, request.body))

    with Server(relay) as server:
        idle = fleet.agent("a", slots=2, keys=f"{QUICK_HEARTBEAT}\nrequests = false", urls=[server.url])
        until(lambda: sum("/slots/a/" in key for key in reads) >= 3, what="three comparisons")
        idle.stop()
    written = {b64decode(operation["key"]).decode() for change in changes for operation in change.values()}
    assert written - {f"lameduck/{fleet.group}/swept"} == {f"lameduck/{fleet.group}/members/a"}
    assert len(held) == 2 and held.items() <= fleet.stored().items()


@pytest.mark.parametrize("freed_by", ["release", "expiry"])
def test_a_slot_that_was_freed_on_purpose_stays_free_and_a_retry_queues(fleet: Fleet, freed_by: str) -> None:
    fleet.make_fail("a")
    a = fleet.holder("a", keys='expire_after = "1s"' if freed_by == "expiry" else "")
    a.wait_for_state("failed")
    if freed_by == "release":
        assert fleet.answer("release", "a").returncode == 0
    fleet.holder("b")
    a.restart()
    assert_waits_for(fleet, "b", a)
    assert (fleet.slots(), fleet.started()) == (["b"], ["a", "b"])


def test_the_release_of_an_earlier_slot_does_not_free_a_later_one(fleet: Fleet, snapshot: Path) -> None:
    a = drained(fleet, "a")
    assert fleet.answer("release", "a").returncode == 0
    fleet.store.save_snapshot(snapshot)
    a.cli("undrain", check=True)
    a.cli("drain", check=True)
    fleet.store.restore_snapshot(snapshot)
    fleet.wait_for_slots("a")


def test_a_waiter_lets_a_holder_write_its_slot_first_after_a_restore(fleet: Fleet, snapshot: Path) -> None:
    fleet.store.save_snapshot(snapshot)
    holder = fleet.holder("a")
    fleet.waiter("b")
    holder.process.signal(signal.SIGSTOP)
    fleet.store.restore_snapshot(snapshot)
    time.sleep(2.5)
    holder.process.signal(signal.SIGCONT)
    until(lambda: any(key.startswith("queue/b") for key in fleet.stored()) or len(fleet.started()) > 1)
    assert fleet.started() == ["a"]


def test_a_machine_whose_saved_run_is_damaged_keeps_its_slot_until_that_is_deleted(fleet: Fleet) -> None:
    a = drained(fleet, "a")
    a.stop()
    saved = a.lameduck.state_dir / "run.jsonl"
    saved.write_text("")
    a.start()
    a.restart()
    assert_waits_for(fleet, "a", fleet.agent("b"))
    time.sleep(2)
    assert fleet.slots() == ["a"] and "run.unreadable" in a.cli("status").stdout
    assert "cannot be undone" in a.cli("undrain").stderr
    for verb in ("drain", "undrain"):
        a.cli(verb, check=True)
    time.sleep(2)
    assert fleet.slots() == ["a"]
    saved.with_suffix(".unreadable").unlink()
    a.restart()
    fleet.wait_for_start("b")


def test_a_machine_whose_slot_was_released_queues_on_every_retry(fleet: Fleet) -> None:
    a = drained(fleet, "a", keys='wait_timeout = "2s"')
    a.reconfigure(a.config.read_text() + '[[step]]\nname = "new"\nrun = "touch ran"\n')
    assert fleet.answer("release", "a").returncode == 0
    drained(fleet, "b")
    for _ in range(2):
        assert "no fleet slot came free" in a.cli("drain").stdout
    assert fleet.slots() == ["b"] and not (a.directory / "ran").exists()
    until(lambda: not any(key.startswith("queue/") for key in fleet.stored()), 5)
    place = ["--address", ",".join(fleet.urls), "--group", fleet.group, "--name", "a"]
    fleet.lameduck.run("gate", fleet.product, *place, "--teardown", "--kind", "stop", "--then", "hold", check=True)
    fleet.wait_for_slots("a", "b")


def test_a_drain_that_never_begins_leaves_the_slot_of_a_damaged_run(fleet: Fleet) -> None:
    with Relay(fleet.store.port) as path:
        a = drained(fleet, "a", keys='wait_timeout = "2s"', urls=[path.url])
        a.stop()
        (a.lameduck.state_dir / "run.jsonl").write_text("")
        a.start()
        path.cut()
        assert a.cli("drain").returncode != 0
        path.heal()
        assert "cannot be undone" in a.cli("undrain").stderr
        a.restart()
        assert_waits_for(fleet, "a", fleet.agent("b"))
        time.sleep(2)
        assert fleet.slots() == ["a"]

"""A slot across a real reboot."""

from rig.servers.etcd import Etcd
from rig.wait import until


def test_a_reboot_keeps_the_slot_until_the_machine_is_back(guest, tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Etcd(tmp_path / "store"))
    fleet = fleet_on(store)
    guest.install_lameduck(f"""
        undo_timeout = "5m"
        {fleet.table("guest", urls=[guest.forward(store.port)])}
        [[step]]
        name = "pool"
        run = "echo left >/dev/ttyS1"
        undo = "echo rejoining >/dev/ttyS1; until [ -e /run/warm ]; do sleep 1; done"
    """)
    guest.spawn("reboot")
    guest.evidence.wait_for("left")
    fleet.wait_for("holders", bool)
    since = fleet.status()["holders"][0]["since"]
    waiter = fleet.waiter("next")

    guest.wait_rebooted(timeout=240)
    guest.evidence.wait_for("rejoining")
    assert [(holder["name"], holder["since"]) for holder in fleet.status()["holders"]] == [("guest", since)]
    assert fleet.wait_for_detail(waiter, "slot held by guest")["state"] == "waiting"

    guest.run("touch /run/warm")
    waiter.wait_for_state("draining")
    fleet.wait_for_member("guest", "restored")


def test_a_reboot_call_that_times_out_still_holds_a_gate_back(guest, tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Etcd(tmp_path / "store"))
    fleet = fleet_on(store)
    step = '[[step]]\nname = "work"\nrun = "true"'
    guest.install_lameduck(fleet.table("guest", urls=[guest.forward(store.port)]) + step)
    # logind stays inside the call while systemd reloads.
    guest.write("/etc/systemd/system-generators/slow", "#!/bin/sh\ntouch /run/reloading; sleep 80\n", 0o755)
    logind = guest.run("systemctl show -P MainPID systemd-logind").stdout.strip()
    guest.run(f"kill -STOP {logind}; lameduck drain --then reboot; sleep 4")
    guest.spawn("systemctl daemon-reload")
    guest.run(f"until [ -e /run/reloading ]; do sleep 0.1; done; kill -CONT {logind}")
    until(lambda: "asking systemd to reboot" in guest.run("journalctl -u lameduck").stdout, interval=0.5)
    place = ["--address", store.url, "--group", fleet.group, "--name", "guest"]
    gate = fleet.lameduck.spawn("gate", "etcd", *place, "--kind", "stop", "--timeout", "35s")
    assert gate.wait() == 3
    assert "cannot reboot" in guest.run("journalctl -u lameduck").stdout

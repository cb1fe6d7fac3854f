"""A slot across a real reboot."""

from rig.servers.etcd import Etcd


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

"""The Terraform module with a fleet's gate."""

import json
import os
import signal
import subprocess

from rig import binary, tools
from rig.paths import PROJECT
from rig.process import Process
from rig.servers.etcd import Etcd
from rig.wait import until

SERVICE = """
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/true
ExecStop=/bin/sh -c 'echo stopped >/dev/ttyS1'
"""
STEPS = """
[[step]]
name = "hand-over"
run = "echo handing over >/dev/ttyS1; until [ -e /run/go ]; do sleep 1; done"
[[step]]
name = "app"
stop_units = ["app.service"]
"""


def apply(fleet, names, tmp_path, cleanup):
    """Creates a gated server for each name. Returns a function that starts a destroy."""
    folder = tmp_path / "terraform"
    folder.mkdir()
    (folder / "main.tf").write_text(f"""
        resource "terraform_data" "server" {{
          for_each = toset({json.dumps(names)})
        }}

        module "gate" {{
          source      = "{os.path.relpath(PROJECT / "packaging/terraform/gate", folder)}"
          for_each    = terraform_data.server
          binary      = "{binary.path()}"
          target      = "{fleet.product}"
          server_id   = each.value.id
          group       = "{fleet.group}"
          name        = each.key
          environment = {{ LAMEDUCK_ADDRESS = "{",".join(fleet.urls)}" }}
        }}
    """)
    terraform, env = tools.program("terraform"), tools.environment(folder)
    for command in (["init"], ["apply", "-auto-approve"]):
        done = subprocess.run([terraform, *command], cwd=folder, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
    argv = [terraform, "destroy", "-auto-approve", "-no-color"]
    return lambda: cleanup.enter_context(Process(argv, folder / "destroy.log", env))


def servers_left(tmp_path):
    resources = json.loads((tmp_path / "terraform/terraform.tfstate").read_text())["resources"]
    return [each["index_key"] for it in resources if it["name"] == "server" for each in it["instances"]]


def test_terraform_destroys_a_group_one_machine_at_a_time(fleet, tmp_path, cleanup):
    names = ["web-0", "web-1", "web-2"]
    for name in names:
        fleet.agent(name)
    destroy = apply(fleet, names, tmp_path, cleanup)
    assert fleet.started() == []

    terraform = destroy()
    fleet.wait_for("queue", lambda queue: len(queue) == 2)
    fleet.let_finish()
    assert terraform.wait() == 0, terraform.log()
    assert [event for event, _ in fleet.marks()] == ["start", "end"] * 3
    assert sorted(fleet.started()) == names


def test_an_interrupted_destroy_leaves_the_queued_guests_untouched_and_a_second_finishes(
    start_guest, fleet_on, tmp_path, cleanup
):
    fleet = fleet_on(cleanup.enter_context(Etcd(tmp_path / "store")))
    guests = {name: start_guest() for name in ("web-0", "web-1", "web-2")}
    for name, guest in guests.items():
        table = fleet.table(name, urls=[guest.forward(fleet.store.port)])
        guest.install_lameduck(table + STEPS, {"/etc/systemd/system/app.service": SERVICE})
        guest.run("systemctl start app.service")
    destroy = apply(fleet, list(guests), tmp_path, cleanup)

    terraform = destroy()
    first = until(lambda: next((it for it in guests.values() if it.evidence.texts()), None), what="a drain")
    queued = [guest for guest in guests.values() if guest is not first]
    fleet.wait_for("queue", lambda queue: len(queue) == 2)
    os.killpg(terraform.pid, signal.SIGINT)
    assert terraform.wait() != 0
    assert servers_left(tmp_path) == list(guests)

    for guest in guests.values():
        guest.run("touch /run/go")
    first.evidence.wait_for("stopped")
    until(lambda: not any(key.startswith(("slots/", "queue/")) for key in fleet.stored()), 120, "an idle group", 0.3)
    for guest in queued:
        assert guest.run("systemctl is-active app.service", check=False).stdout == "active\n"
        assert guest.evidence.texts() == []

    terraform = destroy()
    assert terraform.wait(120) == 0, terraform.log()
    assert servers_left(tmp_path) == []
    for guest in queued:
        guest.evidence.wait_for("stopped")
    lines = sorted((line.at, name, line.text) for name, guest in guests.items() for line in guest.evidence.lines)
    assert [text for _, _, text in lines] == ["handing over", "stopped"] * 3
    assert [name for _, name, _ in lines[::2]] == [name for _, name, _ in lines[1::2]]


def test_a_destroy_does_not_drain_a_machine_that_has_taken_over_the_name(fleet, tmp_path, cleanup):
    old = fleet.agent("db")
    destroy = apply(fleet, ["db"], tmp_path, cleanup)
    old.kill9()
    new = fleet.agent("db")
    until(lambda: sum("/machines/" in key for key in fleet.stored()) == 2, what="both to report")
    fleet.let_finish()

    terraform = destroy()
    assert terraform.wait() == 1 and "another machine has the name" in " ".join(terraform.log().split())
    assert new.status()["run"] is None and servers_left(tmp_path) == ["db"]

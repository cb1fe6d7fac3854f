"""The Terraform module with a fleet's gate."""

import json
import os
import subprocess

from rig import binary, tools
from rig.paths import PROJECT
from rig.process import Process


def test_terraform_destroys_a_group_one_machine_at_a_time(fleet, tmp_path, cleanup):
    names = ["web-0", "web-1", "web-2"]
    for name in names:
        fleet.agent(name)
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
    assert fleet.started() == []

    destroy = cleanup.enter_context(Process([terraform, "destroy", "-auto-approve"], folder / "destroy.log", env))
    fleet.wait_for("queue", lambda queue: len(queue) == 2)
    fleet.let_finish()
    assert destroy.wait() == 0, destroy.log()
    assert [event for event, _ in fleet.marks()] == ["start", "end"] * 3
    assert sorted(fleet.started()) == names

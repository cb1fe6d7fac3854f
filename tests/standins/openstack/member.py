"""A cluster member with a slow service, and the Terraform configuration that manages it."""

import subprocess
from pathlib import Path

from rig import binary, tools
from rig.guest import Guest
from rig.paths import PROJECT
from rig.process import Process
from standins.openstack import Cloud, Instance

SERVER = """
terraform {
  required_providers {
    openstack = { source = "registry.terraform.io/hashicorp/openstack" }
  }
}

resource "openstack_compute_instance_v2" "member" {
  name                = "member"
  image_id            = "debian"
  flavor_id           = "small"
  stop_before_destroy = true
}
"""
VOLUME = """
resource "openstack_compute_volume_attach_v2" "data" {
  instance_id = openstack_compute_instance_v2.member.id
  volume_id   = "data"
}
"""
GATE = """
module "gate" {
  source     = "./gate"
  server_id  = openstack_compute_instance_v2.member.id
  depends_on = [openstack_compute_volume_attach_v2.data]
}
"""
UNIT = """
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/true
ExecStop=/bin/sh -c 'echo handing over >/dev/ttyS1; sleep {seconds}; echo stopped cleanly >/dev/ttyS1'
TimeoutStopSec=20min
"""


def start_slow_service(guest: Guest, seconds: float) -> None:
    guest.write("/etc/systemd/system/member.service", UNIT.format(seconds=seconds))
    guest.run("systemctl start member.service")


def install_agent(guest: Guest, server: Instance, steps: str = "") -> None:
    guest.install_lameduck(f'[openstack]\nmetadata_url = "http://{guest.forward(server.service.port)}"\n{steps}')


class Workspace:
    """A Terraform directory with the gate module at ./gate, and lameduck on its PATH."""

    def __init__(self, directory: Path, cloud: Cloud, configuration: str, program: str = "terraform") -> None:
        self.directory = directory
        self.program = tools.program(program)
        (directory / "bin").mkdir(parents=True)
        (directory / "bin/lameduck").symlink_to(binary.path())
        (directory / "gate").symlink_to(PROJECT / "packaging/terraform/gate")
        (directory / "main.tf").write_text(configuration)
        self.env = tools.environment(directory) | cloud.variables()
        self.env["PATH"] = f"{directory}/bin:{self.env['PATH']}"
        self.run("init", f"-plugin-dir={tools.terraform_plugins()}")

    def run(self, *args: str, check: bool = True, **variables: str) -> subprocess.CompletedProcess[str]:
        """Both streams are in `stdout`."""
        done = subprocess.run(
            self._argv(args),
            cwd=self.directory,
            env=self.env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=280,
        )
        if check and done.returncode != 0:
            raise AssertionError(f"{args} exited with {done.returncode}:\n{done.stdout}")
        return done

    def spawn(self, *args: str) -> Process:
        return Process(self._argv(args), self.directory / "terraform.log", env=self.env, cwd=self.directory)

    def _argv(self, args: tuple[str, ...]) -> list[str]:
        approval = ["-auto-approve"] if args[0] in ("apply", "destroy") else []
        return [str(self.program), args[0], "-no-color", *approval, *args[1:]]

"""A gate on etcd whose machine has died, and whose name another machine has taken."""

import pytest

from rig import binary
from rig.agent import Agent
from rig.paths import PROJECT
from rig.relay import Relay
from rig.wait import until


def start_member(site, label, program=None, store=None):
    config = f'[fleet]\netcd = "{store or site.etcd.url}"\ngroup = "{site.group}"\nname = "db"\n'
    config += f"[[step]]\nname = 'work'\nrun = 'touch {site.directory}/{label}.drained'"
    agent = Agent(site.directory / "agents" / label, config, None, program)
    site.stack.callback(agent.close)
    agent.start()
    return agent


def configure(site, form, is_edited=False):
    gates = {
        "provider": f"""resource "lameduck_gate" "db" {{
            mailbox     = "etcd"
            ack_timeout = "20s"
            {f'group = "{site.group}"' if is_edited else ""}""",
        "module": f"""module "gate" {{
            source      = "{PROJECT}/packaging/terraform/gate"
            target      = "etcd"
            group       = "{site.group}"
            environment = {{ LAMEDUCK_ADDRESS = "{site.etcd.url}", NOTE = "{is_edited}" }}""",
    }
    server = 'resource "terraform_data" "server" {}\n'
    site.configure(server + gates[form] + '\nname = "db"\nserver_id = terraform_data.server.id\n}')


def gate_a_member(site, form):
    """Starts a member, and applies a gate that probes it."""
    member = start_member(site, "old")
    configure(site, form)
    site.apply()
    return member


def refuses(site, command):
    done = site.run(command, "-auto-approve", "-no-color", check=False)
    return done.returncode == 1 and "another machine has the name" in " ".join(done.stderr.split())


@pytest.mark.parametrize("form", ["provider", "module"])
def test_a_second_probe_does_not_tie_the_gate_to_the_other_machine(site, form):
    gate_a_member(site, form).kill9()
    start_member(site, "other")
    configure(site, form, is_edited=True)
    assert refuses(site, "apply") and refuses(site, "destroy")
    assert not list(site.directory.glob("*.drained"))


def test_one_of_the_first_release_that_the_store_has_forgotten_does_not_drain(site):
    gate_a_member(site, "provider").stop()
    site.etcd.save_snapshot(site.directory / "snapshot")
    start_member(site, "other", binary.released())
    until(lambda: sum("/machines/" in key for key in site.etcd.get(f"lameduck/{site.group}/")) == 2)
    site.etcd.restore_snapshot(site.directory / "snapshot")
    assert refuses(site, "destroy")
    assert not list(site.directory.glob("*.drained"))


def test_one_of_the_first_release_that_is_cut_off_for_a_while_does_not_drain(site):
    gate_a_member(site, "module").kill9()
    relay = site.stack.enter_context(Relay(site.etcd.port))
    start_member(site, "other", binary.released(), relay.url)
    mail = f"lameduck/{site.group}/mail/db"
    until(lambda: len(site.etcd.get(f"{mail}/machines/")) == 2)
    relay.cut()
    destroy = site.spawn("-destroy")
    first = until(lambda: site.etcd.get(f"{mail}/request"))
    until(lambda: site.etcd.get(f"{mail}/request") != first, what="the gate to stop waiting for namesakes")
    relay.heal()
    assert destroy.wait(100) == 1 and not list(site.directory.glob("*.drained"))

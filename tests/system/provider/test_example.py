"""The shipped example, with the real OpenStack provider against the stand-in cloud."""

import re

from rig import tools
from rig.paths import PROJECT
from standins.openstack import Cloud, HostMachine


def test_a_new_image_replaces_the_servers_in_turn(site, mirror, start_agent, cleanup, tmp_path):
    cloud = cleanup.enter_context(Cloud())
    servers = [cloud.add(HostMachine(tmp_path / f"console-{number}")) for number in range(4)]
    for server in servers:
        table = f'metadata_url = "{server.service.url}"\nconsole = "{server.machine.device}"\ninterval = "0.3s"'
        step = f"name = 'mark'\nrun = 'echo $(date +%s.%N) {server.id} >>{site.directory}/marks'"
        server.machine.agent = start_agent(f"[openstack]\n{table}\n[[step]]\n{step}")
    old, new = servers[:2], servers[2:]

    example = (PROJECT / "packaging/terraform/examples/provider/main.tf").read_text()
    # The stand-in has no network service.
    example = re.sub(r"network \{[^}]*\}", "", example)
    site.write("main.tf", example.replace("terraform-provider-openstack/openstack", "hashicorp/openstack"))
    site.write("terraform.tfvars", 'flavor_id = "small"\nnetwork_id = "private"\nservers = 2\n')
    site.env |= cloud.variables()
    site.run("init", f"-plugin-dir={mirror}", f"-plugin-dir={tools.terraform_plugins()}")
    site.apply("-var=image_id=debian")
    site.plan("-var=image_id=newer")
    review = site.check("--max-unavailable", "1")
    assert review["findings"] == [] and len(review["drains"]) == 2
    applied = site.apply("tfplan")

    assert sorted(site.steps()) == sorted(server.id for server in old)
    assert max(applied.times("apply_complete", "create", "lameduck_gate.node")) < site.marks()[0][0]
    assert [[event for _, event in server.events] for server in old] == [["delete"], ["delete"]], "no power was cut"
    assert set(cloud.servers) == {server.id for server in new}

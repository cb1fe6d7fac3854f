"""The mailboxes that the other tests leave out, set up in the provider block."""

import pytest

from rig import paths
from rig.http import Reply
from rig.servers.consul import Consul
from rig.wait import until
from standins.aws_ec2 import Ec2
from standins.aws_imds import INSTANCE, REGION, Imds
from standins.azure import Azure
from standins.azure_manager import Manager
from standins.gcp import NAME, Metadata
from standins.gcp_compute import PROJECT, TOKEN, ZONE, Compute


def test_aws_gcp_and_consul_each_probe_and_drain(site, start_agent, cleanup, tmp_path):
    imds, gce = cleanup.enter_context(Imds()), cleanup.enter_context(Metadata())
    ec2, compute = cleanup.enter_context(Ec2(imds)), cleanup.enter_context(Compute(gce))
    consul = cleanup.enter_context(Consul(tmp_path / "consul"))
    console = site.write("console", "")
    ec2.console = console.read_text
    tables = [
        f'[aws]\nmetadata_url = "{imds.url}"\nendpoint_url = "{ec2.url}"\nconsole = "{console}"\ninterval = "100ms"',
        f'[gcp]\nmetadata_url = "{gce.url}"\ninterval = "100ms"',
        f'[fleet]\nconsul = "{consul.url}"\ngroup = "web"\nname = "web-1"',
    ]
    agents = [start_agent(table) for table in tables]

    site.env["GCE_METADATA_HOST"] = f"127.0.0.1:{gce.port}"
    site.provider = f"""
        env = {{
          AWS_ACCESS_KEY_ID         = "{imds.credentials["AccessKeyId"]}"
          AWS_SECRET_ACCESS_KEY     = "{imds.credentials["SecretAccessKey"]}"
          AWS_SESSION_TOKEN         = "{imds.credentials["Token"]}"
          GOOGLE_OAUTH_ACCESS_TOKEN = "{TOKEN}"
        }}
        aws {{
          endpoint_url = "{ec2.url}"
          pace         = "100ms"
        }}
        gcp {{
          endpoint_url = "{compute.url}"
          pace         = "50ms"
        }}
        consul {{ address = ["{consul.url}"] }}
    """
    gates = {
        "aws": f'server_id = "{INSTANCE}"\nregion = "{REGION}"',
        "gcp": f'server_id = "projects/{PROJECT}/zones/{ZONE}/instances/{NAME}"',
        "consul": 'server_id = "web-1"\ngroup = "web"',
    }
    block = 'resource "lameduck_gate" "{0}" {{\nmailbox = "{0}"\nthen = "hold"\n{1}\n}}\n'
    site.configure("".join(block.format(*gate) for gate in gates.items()))
    site.apply()
    assert [agent.status()["run"] for agent in agents] == [None] * 3

    assert site.apply("-destroy").diagnostics("warning") == []
    runs = [agent.status()["run"] for agent in agents]
    assert [(run["state"], run["kind"], run["trigger"]) for run in runs] == [("drained", "terminate", "gate")] * 3


@pytest.mark.parametrize(
    "head",
    [
        f'module "gate" {{\nsource = "{paths.PROJECT}/packaging/terraform/gate"\ntarget = "gcp"',
        'resource "lameduck_gate" "gate" {\nmailbox = "gcp"',
    ],
    ids=["module", "provider"],
)
def test_a_gcp_gate_probes_a_new_zone_spares_a_replacement_and_is_skipped_by_id(site, start_agent, cleanup, head):
    gce = cleanup.enter_context(Metadata())
    compute = cleanup.enter_context(Compute(gce))
    agent = start_agent(f'[gcp]\nmetadata_url = "{gce.url}"\ninterval = "100ms"')
    site.env |= {
        "GCE_METADATA_HOST": f"127.0.0.1:{gce.port}",
        "GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN,
        "LAMEDUCK_ENDPOINT_URL": compute.url,
        "LAMEDUCK_PACE": "20ms",
    }
    machine = f'server_id = var.id\nname = "{NAME}"\nzone = var.zone\nproject = "{PROJECT}"\nthen = "hold"'
    site.configure(f'variable "id" {{}}\nvariable "zone" {{ default = "{ZONE}" }}\n{head}\n{machine}\n}}\n')
    site.apply(f"-var=id={compute.id}")

    compute.id = "222"
    site.apply("-var=id=222")
    assert agent.status()["run"] is None

    moved = site.apply("-var=id=222", "-var=zone=europe-west1-c", check=False)
    assert moved.returncode == 1 and "no such machine in zone europe-west1-c" in moved.output
    if head.startswith("module"):
        # Its gate has taken the wrong zone. The provider's has kept the right one.
        lost = site.apply("-destroy", "-var=id=222", check=False)
        assert lost.returncode == 1 and "never been seen there" in lost.output
    assert "SKIPPED" in site.apply("-destroy", "-var=id=222", env={"LAMEDUCK_SKIP": "222"}).output
    assert agent.status()["run"] is None


@pytest.mark.parametrize("form", ["module", "provider"])
def test_azure_probes_and_drains(site, start_agent, cleanup, form):
    imds = cleanup.enter_context(Azure())
    manager = cleanup.enter_context(Manager(imds, site.write("console", ""), in_scale_set=form == "provider"))
    agent = start_agent(f'[azure]\nmetadata_url = "{imds.url}"\nconsole = "{manager.console}"\ninterval = "100ms"')
    site.env |= manager.variables()
    head = {
        "module": f'module "gate" {{\nsource = "{paths.PROJECT}/packaging/terraform/gate"\ntarget = "azure"',
        "provider": 'resource "lameduck_gate" "web" {\nmailbox = "azure"',
    }
    site.configure(f'{head[form]}\nserver_id = "{imds.compute["vmId"]}"\nname = "{manager.id}"\nthen = "hold"\n}}')
    site.apply()
    assert agent.status()["run"] is None
    site.apply("-destroy")
    assert agent.status()["run"]["state"] == "drained"


def test_a_report_from_before_the_request_does_not_clear_drain_begun(site, start_agent, cleanup):
    gce = cleanup.enter_context(Metadata())
    compute = cleanup.enter_context(Compute(gce))
    step = f'[[step]]\nname = "a"\nrun = "touch {site.directory}/began; sleep 600"'
    start_agent(f'[gcp]\nmetadata_url = "{gce.url}"\ninterval = "100ms"\n{step}')
    site.env |= {"GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN, "LAMEDUCK_ENDPOINT_URL": compute.url, "LAMEDUCK_PACE": "50ms"}
    site.env["GCE_METADATA_HOST"] = f"127.0.0.1:{gce.port}"
    server_id = f"projects/{PROJECT}/zones/{ZONE}/instances/{NAME}"
    site.configure(f'resource "lameduck_gate" "it" {{\nmailbox = "gcp"\nserver_id = "{server_id}"\n}}')
    site.apply()
    gce.inject(Reply(429), times=None, when=lambda request: request.method == "PUT")
    site.apply("-destroy", env={"LAMEDUCK_ACK_TIMEOUT": "4s"}, check=False)
    until((site.directory / "began").exists)
    site.apply("-refresh-only")
    assert site.state("lameduck_gate")[0]["drain_begun"]

"""What `doctor` learns from the servers of these steps, without changing them."""

import json

import pytest

from rig.last_step import step
from rig.process import free_port
from rig.servers.goiardi import Goiardi
from rig.servers.haproxy import Haproxy
from standins.digitalocean import DROPLET, TOKEN, DigitalOcean
from standins.otc_scaling import OtcScaling


@pytest.fixture
def findings(lameduck):
    def findings(config):
        checks = json.loads(lameduck.run("doctor", "--json", "-c", lameduck.config(config)).stdout)["checks"]
        return "\n".join(f"{check['level']}: {check['detail']}" for check in checks)

    return findings


def test_haproxy_and_connections(findings, cleanup, tmp_path):
    lb = cleanup.enter_context(Haproxy(tmp_path / "lb", {"web-1": free_port()}))
    config = step(f'haproxy = {{ socket = "{lb.socket}", server = "web/web-1" }}')
    assert f"ok: web/web-1 at {lb.socket}" in findings(config)
    assert "grants only level operator" in findings(config.replace("admin.sock", "operator.sock"))
    assert lb.status("web/web-1") == "ready"
    assert f"ok: 0 connections on port {lb.port}" in findings(step(f"connections = {{ port = {lb.port} }}"))
    assert "so the step would not wait" in findings(step(f"connections = {{ port = {free_port()} }}"))


def test_chef(findings, lameduck, cleanup, tmp_path):
    chef = cleanup.enter_context(Goiardi(tmp_path / "goiardi"))
    lameduck.write("client.pem", chef.register("web-1"), 0o600)
    lameduck.write("client.rb", f'chef_server_url "{chef.url}"\nnode_name "web-1"')
    assert f"ok: Chef at {chef.url} accepts web-1 and has web-1" in findings(step('chef.config_file = "client.rb"'))
    assert chef.holds("web-1") == ["nodes", "clients"]


def test_digitalocean(findings, lameduck, cleanup):
    cloud = cleanup.enter_context(DigitalOcean())
    lameduck.write("token", TOKEN, 0o600)
    keys = f'token_file = "token", api_url = "{cloud.url}", metadata_url = "{cloud.url}"'
    assert f"ok: droplet {DROPLET} is web-1" in findings(step(f"digitalocean_snapshot = {{ {keys} }}"))
    assert cloud.actions == []


def test_otc_scaling(findings, cleanup):
    cloud = cleanup.enter_context(OtcScaling())
    config = f'[otc_scaling]\nmetadata_url = "{cloud.url}"\nendpoint_url = "{cloud.url}"'
    assert f"ok: {cloud.me.id} is in web, whose hook `lameduck` will hold it" in findings(config)
    cloud.group.hooks.clear()
    assert "has no INSTANCE_TERMINATING hook" in findings(config)

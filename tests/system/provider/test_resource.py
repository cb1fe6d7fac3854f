"""One `lameduck_gate`: its arguments, its failures, and the process that serves it."""

import os
import signal
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from rig.http import Reply, Server
from rig.servers.etcd import Etcd
from rig.wait import until

SERVER = 'resource "terraform_data" "server" {}\n'


def gated(arguments="", name="a"):
    return f"""{SERVER}
        resource "lameduck_gate" "server" {{
          server_id = terraform_data.server.id
          mailbox   = "etcd"
          name      = "{name}"
          {arguments}
        }}
    """


def create(site, arguments=""):
    site.start("a")
    site.configure(gated(arguments))
    site.apply()


def intact(site):
    return len(site.state("lameduck_gate")) == len(site.state("terraform_data")) == 1


def test_a_failed_probe_leaves_no_tainted_gate(site):
    site.configure(gated('ready_timeout = "2s"'))
    [error] = site.apply(check=False).diagnostics()
    assert "a failed its probe" in error and "no agent answered" in error
    assert site.state("lameduck_gate") == []
    create(site)
    assert intact(site) and site.steps() == []


def test_create_waits_for_the_ready_url(site, cleanup):
    replies = iter([Reply(503)])
    health = cleanup.enter_context(Server(lambda _: next(replies, Reply())))
    create(site, f'ready_url = "{health.url}/health"')
    assert len(health.requests) == 2


def test_a_new_name_is_probed_and_drains_nothing(site):
    create(site)
    site.configure(gated('ready_timeout = "2s"', name="typo"))
    assert "typo failed its probe" in site.apply(check=False).diagnostics()[0]
    assert site.state("lameduck_gate")[0]["name"] == "a" and site.steps() == []


def test_keep_drains_and_refuses_until_released(site):
    create(site, "keep = true")
    server_id = site.state("terraform_data")[0]["id"]
    for env in ({}, {"LAMEDUCK_RELEASE": "b", "LAMEDUCK_SKIP": "a"}):
        [error] = site.apply("-destroy", env=env, check=False).diagnostics()
        assert "a is kept" in error and f"LAMEDUCK_RELEASE={server_id}" in error
        assert intact(site) and site.steps() == ["start a", "end a"]
    site.apply("-destroy", env={"LAMEDUCK_RELEASE": f"b, {server_id}"})
    assert site.state("terraform_data") == []


def test_keep_is_also_released_in_the_provider_block(site):
    site.provider += '\nrelease = ["a"]'
    create(site, "keep = true")
    site.apply("-destroy")
    assert site.steps() == ["start a", "end a"]


def test_a_disabled_gate_goes_without_touching_its_server(site):
    create(site)
    site.configure(gated("enabled = false"))
    site.apply()
    site.plan("-destroy")
    assert [finding["rule"] for finding in site.check()["findings"]] == ["disabled"]
    site.configure(SERVER)
    site.plan()
    assert site.check()["findings"] == []
    site.apply("tfplan")
    assert site.state("lameduck_gate") == [] and site.agents["a"].status()["run"] is None


def test_variables_outrank_the_state_and_a_waiver_is_a_warning(site):
    site.configure(gated('probe = false\nack_timeout = "1h"\nif_silent = "fail"'))
    site.apply()
    waiver = {"LAMEDUCK_ACK_TIMEOUT": "1s", "LAMEDUCK_IF_SILENT": "proceed"}
    [warning] = site.apply("-destroy", env=waiver).diagnostics("warning")
    assert "WITHOUT A DRAIN" in warning


def test_stray_variables_neither_spare_a_drain_nor_redirect_it(site):
    create(site)
    site.apply("-destroy", env={"LAMEDUCK_PROBE": "1", "LAMEDUCK_NAME": "b", "LAMEDUCK_GROUP": "other"})
    assert site.steps() == ["start a", "end a"]


def test_bad_arguments_fail_validation(site):
    bad = ["max_concurrent = 0", 'kind = "delete"', 'timeout = "5M"', 'mailbox = "etdc"']
    blocks = [f'server_id = "a"\n{it}' + ("" if "mailbox" in it else '\nmailbox = "etcd"') for it in bad]
    site.configure("".join(f'resource "lameduck_gate" "g{n}" {{\n{block}\n}}\n' for n, block in enumerate(blocks)))
    errors = " ".join(site.run("validate", "-no-color", check=False).stderr.split())
    for expected in ("`max_concurrent`", "`kind` must be one of", "would be months", "it must be one of"):
        assert expected in errors


def test_credentials_come_from_the_provider_block_and_stay_out_of_state_and_log(site, tmp_path, cleanup):
    site.etcd = cleanup.enter_context(Etcd(tmp_path / "etcd"))
    site.etcd.enable_auth("operator", "correct-horse", "lameduck/")
    place = f'etcd {{\n address = ["{site.etcd.url}"]\n group = "{site.group}"\n user = "operator"\n}}'
    site.start("a", env={"ETCDCTL_USER": "operator", "ETCDCTL_PASSWORD": "correct-horse"})
    site.env["ETCDCTL_PASSWORD"] = "stale"
    site.provider = place
    site.configure(gated())
    assert "failed its probe" in site.apply(check=False).diagnostics()[0]

    site.provider = f'{place}\nenv = {{ ETCDCTL_PASSWORD = "correct-horse" }}'
    site.configure(gated())
    done = site.run("apply", "-auto-approve", env={"TF_LOG_PROVIDER": "TRACE"})
    assert "a: ready: lameduck" in done.stderr
    assert "correct-horse" not in done.stdout + done.stderr + (site.directory / "terraform.tfstate").read_text()


def draining(site):
    """A destroy that is in the middle of a drain, its provider's process id, and the file that holds the drain."""
    create(site)
    hold = site.write("hold-a", "")
    destroy = site.spawn("-destroy")
    until(site.steps, what="the drain to start")

    def only_child():
        files = Path(f"/proc/{destroy.pid}/task").glob("*/children")
        children = [int(child) for file in files for child in file.read_text().split()]
        return len(children) == 1 and children[0]

    return destroy, until(only_child, what="the plan's provider to exit"), hold


@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_ctrl_c_stops_and_keeps_the_state(site):
    destroy, _, hold = draining(site)
    os.killpg(destroy.pid, signal.SIGINT)
    assert destroy.wait() == 1
    assert "interrupted while" in destroy.log() and intact(site)
    assert not [key for key in site.etcd.get(f"lameduck/{site.group}/") if key.endswith("/request")]
    hold.unlink()
    site.apply("-destroy")
    assert site.steps() == ["start a", "end a"]


def test_the_provider_has_only_a_private_socket_and_dies_with_terraform(site):
    destroy, provider, _ = draining(site)
    inodes = set()
    for link in Path(f"/proc/{provider}/fd").iterdir():
        with suppress(FileNotFoundError):
            inodes.add(link.readlink().name)

    def sockets(table, inode_column):
        rows = [line.split() for line in Path(f"/proc/{provider}/net/{table}").read_text().splitlines()[1:]]
        return [row for row in rows if f"socket:[{row[inode_column]}]" in inodes]

    listening = "0A"
    assert [row for table in ("tcp", "tcp6") for row in sockets(table, 9) if row[3] == listening] == []
    [path] = {Path(row[7]) for row in sockets("unix", 6) if len(row) > 7}
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700 and path.parent.stat().st_uid == os.geteuid()

    destroy.kill9()
    until(lambda: not path.parent.exists(), what="the provider to clean up and exit")


def test_a_long_tmpdir_does_not_stop_it(site, tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    site.configure(gated())
    site.run("validate", env={"TMPDIR": str(folder)})

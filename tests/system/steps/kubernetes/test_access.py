"""How `kubernetes` finds its cluster and credentials, and what it says when they are wrong."""

import json
import socket
from pathlib import Path

import pytest

from rig.last_step import run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.servers.kubernetes import SLOW, certificate
from rig.wait import until


def config(kubeconfig, node, more="", *keys):
    return step(f'kubernetes = {{ kubeconfig = "{kubeconfig}", node = "{node}"{more} }}', *keys)


def plugin(command, **more):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": str(command), **more}}


def credential(**status):
    return json.dumps({"kind": "ExecCredential", "status": status})


def test_the_defaults_are_the_home_folder_and_the_host_name(lameduck, site, env):
    host = socket.gethostname().lower()
    site.add_node(host)
    lameduck.write("home/.kube/config", "\ufeff" + Path(env["KUBECONFIG"]).read_text().replace("\n", "\r\n"))
    assert run(lameduck, step("kubernetes = {}")) == ("done", f"{host} drained: 0 pods evicted")


def test_an_empty_current_context_does_not_hide_that_of_a_later_file(lameduck, site, env):
    first = lameduck.write("first.yaml", 'apiVersion: v1\nkind: Config\ncurrent-context: ""\n')
    merged = {**env, "KUBECONFIG": f"{first}:{env['KUBECONFIG']}"}
    assert run(lameduck, step(f'kubernetes = {{ node = "{site.name}" }}'), env=merged)[0] == "done"


def test_a_wrong_node_or_selector_is_no_empty_node(lameduck, cluster, env):
    state, detail = run(lameduck, step('kubernetes = { node = "typo" }'), env=env)
    assert state == "failed" and f"{cluster.url} has no node `typo`; set `node`" in detail
    state, detail = run(lameduck, step('kubernetes = { selector = "pool=typo" }'), env=env)
    assert state == "failed" and f"no node at {cluster.url} matches `pool=typo`" in detail


def test_refused_credentials(lameduck, cluster, site):
    state, detail = run(lameduck, config(cluster.kubeconfig({"token": "expired-token"}), site.name))
    assert state == "failed" and f"{cluster.url} refused the credentials (401); renew" in detail
    for user in (
        certificate(cluster.authority.issue(common_name="intern")),
        certificate(cluster.authority.issue(common_name="root", organization="system:masters")) | {"as": "intern"},
    ):
        state, detail = run(lameduck, config(cluster.kubeconfig(user), site.name))
        assert state == "failed" and f"{cluster.url} refused" in detail
        assert 'User "intern" cannot get' in detail and "grant that with RBAC" in detail


def test_credentials_that_may_not_evict_fail_without_waiting(lameduck, cluster, site):
    cluster.kubectl("create", "clusterrole", site.name, "--verb=get,list,patch", "--resource=nodes,pods")
    cluster.kubectl("create", "clusterrolebinding", site.name, f"--clusterrole={site.name}", "--user=viewer")
    cluster.wait_allowed("viewer")
    site.add_pod("web-1")
    viewer = cluster.kubeconfig(certificate(cluster.authority.issue(common_name="viewer")))
    state, detail = run(lameduck, config(viewer, site.name))
    assert state == "failed" and 'cannot create resource "pods/eviction"' in detail


def test_a_kubelet_cannot_delete_its_node(lameduck, cluster, site):
    text = config(cluster.kubelet_kubeconfig(site.name), site.name, ", delete_node = true")
    state, detail = run(lameduck, text, "--kind", "terminate")
    assert state == "failed" and detail.startswith(f"drained, but cannot delete {site.name}: {cluster.url} refused")


def test_an_unreachable_server(lameduck, cluster, token):
    url = f"https://127.0.0.1:{free_port()}"
    text = config(cluster.kubeconfig({"token": token}, server=url), "a")
    assert "`server` in the kubeconfig" in waits_with(lameduck, text, f"cannot reach {url}")


def test_tls_is_verified(lameduck, cluster, site, token, authority):
    def attempt(**settings):
        return run(lameduck, config(cluster.kubeconfig({"token": token}, **settings), site.name))

    for settings in ({"certificate-authority": str(authority.cert)}, {"tls-server-name": "other.example"}):
        state, detail = attempt(**settings)
        assert state == "failed" and f"TLS with {cluster.url} failed" in detail
    state, detail = attempt(**{"insecure-skip-tls-verify": True})
    assert state == "failed" and "`certificate-authority`" in detail
    assert attempt(**{"tls-server-name": "localhost"})[0] == "done"


def test_a_broken_kubeconfig_is_not_quoted(lameduck, env):
    broken = lameduck.write("broken", "users:\n- name: a\n  user:\n    token: [hunter2\n")
    state, detail = run(lameduck, config(broken, "a"))
    assert state == "failed" and detail.startswith(f"{broken}:") and "hunter2" not in detail
    state, detail = run(lameduck, config(env["KUBECONFIG"], "a", ', context = "typo"'))
    assert state == "failed" and "has no context `typo`" in detail


@pytest.mark.usefixtures("token")
def test_a_plugins_token_is_renewed_and_never_shown(start_agent, lameduck, cluster, site):
    account = f"{site.core}/serviceaccounts"
    cluster.create(account, "first")
    cluster.create(account, "second")
    tokens = [cluster.token(site.name, name) for name in ("first", "second")]
    group = f"system:serviceaccounts:{site.name}"
    cluster.kubectl("create", "clusterrolebinding", site.name, "--clusterrole=lameduck", f"--group={group}")
    cluster.wait_allowed("anyone", group)
    lameduck.write("answers/token.json", credential(token=tokens[0]))
    script = lameduck.write("get-token", '#!/bin/sh\necho logging in >&2\ncat "$FOLDER/$1"\n', 0o755)
    folder = [{"name": "FOLDER", "value": str(lameduck.directory / "answers")}]
    site.add_pod("web-1", {"labels": SLOW})
    agent = start_agent(config(cluster.kubeconfig(plugin(script, args=["token.json"], env=folder)), site.name))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 pod left")
    assert agent.log().count("logging in") == 1

    lameduck.write("answers/token.json", credential(token=tokens[1]))
    cluster.api("DELETE", f"{account}/first")
    until(lambda: agent.log().count("logging in") >= 2, what="the first token to be refused")
    cluster.end_pod(site.name, "web-1")
    agent.wait_for_state("drained")
    assert not any(token in agent.log() for token in tokens)


def test_a_plugins_certificate(lameduck, cluster, site):
    identity = cluster.authority.issue(common_name=f"system:node:{site.name}", organization="system:nodes")
    answer = credential(clientCertificateData=identity.cert.read_text(), clientKeyData=identity.key.read_text())
    kubeconfig = cluster.kubeconfig(plugin("cat", args=[str(lameduck.write("answer.json", answer))]))
    assert run(lameduck, config(kubeconfig, site.name))[0] == "done"


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("echo session expired >&2; exit 3", "failed (exit status 3): session expired"),
        ("echo hunter2", "did not print an ExecCredential"),
    ],
)
def test_a_plugin_that_gives_nothing(lameduck, cluster, script, text):
    state, detail = run(lameduck, config(cluster.kubeconfig(plugin("sh", args=["-c", script])), "a"))
    assert state == "failed" and text in detail and "hunter2" not in detail


def test_a_plugin_that_hangs_is_named_and_can_be_ended(start_agent, cluster):
    agent = start_agent(config(cluster.kubeconfig(plugin("sleep", args=["600"])), "a"))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "waiting for the credential plugin `sleep`")
    agent.cli("undrain", check=True)


def test_doctor_finds_what_a_drain_would_meet_and_changes_nothing(lameduck, cluster, site):
    def doctor(more=""):
        text = config(cluster.kubelet_kubeconfig(site.name), site.name, more)
        return " ".join(lameduck.run("doctor", "-c", lameduck.config(text)).stdout.split())

    site.add_pod("web-1")
    assert f"{site.name} at {cluster.url}: 1 pod to evict" in doctor(', delete_after = "5m"')
    assert "may not delete nodes" in doctor(", delete_node = true")
    site.add_pod("bare", owner=False)
    assert "set `force = true`" in doctor()
    assert (site.cordoned(), len(site.pods())) == (False, 2)


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ('{ node = "a", selector = "b" }', "not both"),
        ('{ selector = "" }', "`selector` is empty"),
        ("{ grace_period = 0 }", "while they still run"),
        ('{ kubeconfig = "absent" }', "cannot read the kubeconfig"),
    ],
)
def test_check_refuses(lameduck, table, text):
    done = lameduck.run("check", "-c", lameduck.config(step(f"kubernetes = {table}")))
    assert done.returncode == 2 and text in done.stderr

"""`kubernetes` when time is short, when pods refuse, and when a node may be another machine's."""

import json
import socket
from pathlib import Path

import pytest

from rig.http import Server
from rig.last_step import run, step, wait_for_detail
from rig.servers import forward
from rig.servers.kubernetes import SLOW
from rig.wait import until
from standins.aws_imds import Imds

WEB = {"labels": {"app": "web"}}
EXCLUSION = "node.kubernetes.io/exclude-from-external-load-balancers"
NOTE = "lameduck/cordoned-by"
TERMINATE = ("--kind", "terminate")


def config(site, more=""):
    return step(f'kubernetes = {{ node = "{site.name}"{more} }}')


def terminating(site, name):
    return "deletionTimestamp" in site.pods()[name]["metadata"]


def test_a_budget_gives_way_in_time_for_the_grace_period_only_with_delete_after(lameduck, site, env):
    site.add_pod("web-1", WEB)
    site.add_budget("web-pdb", "web", 1)
    assert run(lameduck, config(site), "--deadline", "4s", env=env)[0] == "timed_out"
    assert not terminating(site, "web-1")
    assert run(lameduck, config(site, ', delete_after = "5m"'), "--deadline", "20s", env=env)[0] == "done"
    assert site.pods() == {}


def test_a_spot_notice_that_joins_a_drain_shortens_it_pod_by_pod(start_agent, cleanup, site, env):
    for name, grace in [("slow", 600), ("quick", 1)]:
        site.add_pod(name, WEB, terminationGracePeriodSeconds=grace)
    site.add_budget("web-pdb", "web", 2)
    imds = cleanup.enter_context(Imds())
    aws = f'[aws]\nmetadata_url = "{imds.url}"\nendpoint_url = "{imds.url}"\ninterval = "100ms"\n'
    agent = start_agent(aws + config(site, ', delete_after = "14m"'), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "2 pods left")
    imds.interrupt(seconds=200)
    wait_for_detail(agent, f"1 pod left; {site.name}/quick blocked by budget")


def test_a_machine_that_goes_regardless_evicts_all_but_the_pod_that_would_be_lost(lameduck, site, env):
    site.add_pod("web-1")
    site.add_pod("cache", volumes=[{"name": "scratch", "emptyDir": {}}])
    state, detail = run(lameduck, config(site), "--deadline", "1m", env=env)
    assert (state, set(site.pods())) == ("failed", {"cache"}) and "cache would lose emptyDir data" in detail


def test_a_refused_pod_fails_the_step_only_once_the_others_have_ended(start_agent, cluster, site, env):
    site.add_pod("slow", {"labels": SLOW})
    site.add_pod("web-1", WEB)
    for name in ("one", "two"):
        site.add_budget(name, "web", 1)
    agent = start_agent(config(site), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"slow is terminating; {site.name}/web-1 is under more than one budget")
    cluster.end_pod(site.name, "slow")
    assert "more than one budget" in agent.wait_for_state("failed")["steps"][0]["detail"]


def test_pods_that_overflow_a_page_are_read_in_smaller_ones(lameduck, site, env):
    for number in range(70):
        site.add_pod(f"large-{number}", {"annotations": {"a": "x" * 250_000}}, phase="Pending")
    assert run(lameduck, config(site), env=env) == ("done", f"{site.name} drained: 70 pods evicted")
    assert site.pods() == {}


def test_a_kubelet_labels_and_annotates_its_node_and_undoes_both(start_agent, cluster, site):
    agent = start_agent(config(site), {"KUBECONFIG": str(cluster.kubelet_kubeconfig(site.name))})
    before = site.node()["metadata"]
    run_id = json.loads(agent.cli("drain", "--json", check=True).stdout)["run"]
    drained = site.node()["metadata"]
    assert EXCLUSION in drained["labels"]
    assert drained["annotations"][NOTE] == f"lameduck-{run_id} on {socket.gethostname()} (drain, stop)"
    agent.cli("undrain", check=True)
    after = site.node()["metadata"]
    assert (after.get("labels"), after["annotations"]) == (before.get("labels"), before["annotations"])


def test_an_operators_exclusion_stays_and_none_is_added_if_unwanted(start_agent, lameduck, cluster, site, env):
    assert run(lameduck, config(site, ", exclude_from_load_balancers = false"), env=env)[0] == "done"
    assert EXCLUSION not in site.node()["metadata"].get("labels", {})
    cluster.kubectl("uncordon", site.name)
    cluster.kubectl("label", "node", site.name, f"{EXCLUSION}=true")
    agent = start_agent(config(site), env)
    for command in ("drain", "undrain"):
        agent.cli(command, check=True)
    assert site.node()["metadata"]["labels"][EXCLUSION] == "true"


def test_a_host_name_alone_deletes_no_node(lameduck, cluster, site, env):
    name, text = socket.gethostname().lower(), step("kubernetes = { delete_node = true }")
    site.add_node(name)

    def report_boot(boot_id):
        cluster.api("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"nodeInfo": {"bootID": boot_id}}})

    report_boot("another machine's")
    state, detail = run(lameduck, step("kubernetes = {}"), env=env)
    assert (state, site.cordoned(name)) == ("failed", False) and "another machine's ids" in detail
    report_boot("")
    state, detail = run(lameduck, text, *TERMINATE, env=env)
    assert state == "failed" and "too little to delete it" in detail and site.node(name)
    report_boot(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    assert (run(lameduck, text, *TERMINATE, env=env)[0], site.node(name)) == ("done", None)


def test_a_node_that_leaves_the_pool_during_the_drain_is_not_deleted(start_agent, cluster, site, env):
    moved = f"{site.name}-a"
    site.add_node(moved, pool=site.name)
    site.add_pod("db", {"labels": SLOW}, nodeName=moved)
    action = f'kubernetes = {{ selector = "pool={site.name}", delete_node = true }}'
    agent = start_agent(step(action, 'when = ["terminate"]'), env)
    agent.cli("drain", "--no-wait", *TERMINATE, check=True)
    wait_for_detail(agent, "1 pod left")
    cluster.api("PATCH", f"/api/v1/nodes/{moved}", {"metadata": {"labels": {"pool": "other"}}})
    site.add_pod("late", {"labels": SLOW}, phase="Pending", nodeName=moved)
    until(lambda: terminating(site, "late"))
    for name in ("db", "late"):
        cluster.end_pod(site.name, name)
    agent.wait_for_state("drained")
    assert site.node(moved)


def test_the_iscsi_volume_of_a_pod_that_stays_is_not_waited_for(lameduck, site, env):
    volume = {"name": "data", "iscsi": {"targetPortal": "10.0.0.1:3260", "iqn": "iqn.2001-04.com.example:a", "lun": 1}}
    site.add_pod("daemon", owner=site.add_workload("daemonsets", "logs"), volumes=[volume])
    until(lambda: site.node()["status"].get("volumesAttached"), what="the controller to attach the volume")
    assert run(lameduck, config(site), "--deadline", "30s", env=env)[0] == "done"


def test_a_pod_that_the_kubelet_ended_past_its_budget_was_not_evicted(start_agent, cluster, site, env):
    site.add_pod("web-1", WEB)
    site.add_budget("web-pdb", "web", 1)
    agent = start_agent(config(site), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "blocked by budget")
    cluster.api("PATCH", f"{site.core}/pods/web-1/status", {"status": {"phase": "Failed", "reason": "Terminated"}})
    assert f"own shutdown ended {site.name}/web-1" in agent.wait_for_state("failed")["steps"][0]["detail"]
    assert agent.cli("drain").returncode == 1
    agent.cli("undrain", check=True)
    agent.cli("drain", check=True)


def test_nor_was_one_that_it_ended_between_the_list_and_the_eviction(lameduck, cluster, site, cleanup):
    site.add_pod("web-1", WEB)
    site.add_budget("web-pdb", "web", 1)
    ended = {"status": {"phase": "Failed", "reason": "Terminated"}}

    def relay(request):
        reply = forward(cluster.url, request, {"Content-Type": request.headers.get("Content-Type", "")}, cluster.tls)
        if request.path == "/api/v1/pods" and site.cordoned() and site.pods():
            cluster.api("PATCH", f"{site.core}/pods/web-1/status", ended)
        return reply

    front = cleanup.enter_context(Server(relay))
    state, detail = run(lameduck, config(site), env={"KUBECONFIG": str(cluster.kubeconfig({}, server=front.url))})
    assert state == "failed" and f"own shutdown ended {site.name}/web-1" in detail


@pytest.mark.parametrize(("more", "level"), [("", "problem"), (', delete_after = "5m"', "ok")])
def test_doctor_asks_whether_the_evictions_would_be_allowed(lameduck, site, env, more, level):
    site.add_pod("free")
    site.add_pod("web-1", WEB)
    site.add_budget("web-pdb", "web", 1)
    checks = json.loads(lameduck.run("doctor", "--json", "-c", lameduck.config(config(site, more)), env=env).stdout)
    [found] = [check for check in checks["checks"] if check["name"] == "step it"]
    assert found["level"] == level and "web-1 blocked by budget web-pdb" in found["detail"]
    assert not (site.cordoned() or terminating(site, "free") or terminating(site, "web-1"))

"""`kubernetes`, against a real API server and controller manager."""

import json
import signal
import time

import pytest

from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.servers.kubernetes import SLOW
from rig.wait import until

WEB = {"labels": {"app": "web"}}
MIRROR = {"annotations": {"kubernetes.io/config.mirror": "x"}}
ATTACHMENTS = "/apis/storage.k8s.io/v1/volumeattachments"


def config(site, more="", *keys):
    return step(f'kubernetes = {{ node = "{site.name}"{more} }}', *keys)


def begin(start_agent, text, env, *args):
    agent = start_agent(text, env)
    agent.cli("drain", "--no-wait", *args, check=True)
    return agent


def test_a_kubelet_drains_its_own_node_and_can_repeat(lameduck, cluster, site):
    site.add_node(f"{site.name}-other")
    site.add_pod("elsewhere", nodeName=f"{site.name}-other")
    site.add_pod("daemon", owner=site.add_workload("daemonsets", "logs"))
    site.add_pod("static", MIRROR, owner=False, phase="Failed")
    site.add_pod("web-1")
    site.add_pod("bare", owner=False, volumes=[{"name": "scratch", "emptyDir": {}}])
    text = example("kubernetes.toml", {"/etc/kubernetes/kubelet.conf": cluster.kubelet_kubeconfig(site.name)})

    lameduck.run("run", "--dry-run", "-c", lameduck.config(text), check=True)
    assert (site.cordoned(), len(site.pods())) == (False, 5)
    assert run(lameduck, text) == ("done", f"{site.name} drained: 2 pods evicted")
    assert run(lameduck, text) == ("done", f"{site.name} drained: 0 pods evicted")
    assert set(site.pods()) == {"elsewhere", "daemon", "static"}
    assert (site.cordoned(), site.cordoned(f"{site.name}-other")) == (True, False)


def test_it_waits_for_pods_side_by_side_across_a_crash_and_undoes(start_agent, cluster, site, env):
    for name in ("web-1", "web-2"):
        site.add_pod(name, {"labels": SLOW})
    agent = begin(start_agent, config(site, ', grace_period = "7s"'), env)
    wait_for_detail(agent, f"2 pods left; {site.name}/web-1 is terminating")
    assert [pod["metadata"]["deletionGracePeriodSeconds"] for pod in site.pods().values()] == [7, 7]
    agent.kill9()
    cluster.end_pod(site.name, "web-1")
    agent.start()
    wait_for_detail(agent, f"1 pod left; {site.name}/web-2 is terminating")
    cluster.end_pod(site.name, "web-2")
    agent.wait_for_state("drained")
    assert site.cordoned()
    agent.cli("undrain", check=True)
    assert not site.cordoned()


@pytest.mark.parametrize("when", ["before", "anew", "by another lameduck"])
def test_an_operators_cordon_stays(start_agent, lameduck, cluster, site, env, when):
    if when == "before":
        cluster.kubectl("cordon", site.name)
    agent = start_agent(config(site), env)
    agent.cli("drain", check=True)
    if when != "before":
        cluster.kubectl("uncordon", site.name)
    if when == "anew":
        cluster.kubectl("cordon", site.name)
    if when == "by another lameduck":
        assert run(lameduck, config(site), env=env)[0] == "done"
    agent.cli("undrain", check=True)
    assert site.cordoned()


def test_it_names_the_budget_and_goes_on_when_that_allows(start_agent, site, env):
    site.add_pod("web-2", WEB)
    site.add_pod("free")
    site.add_budget("web-pdb", "web", 1)
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, f"1 pod left; {site.name}/web-2 blocked by budget web-pdb (needs 1 healthy pods")
    site.add_node(f"{site.name}-other")
    site.add_pod("web-3", WEB, nodeName=f"{site.name}-other")
    agent.wait_for_state("drained")
    assert set(site.pods()) == {"web-3"}


@pytest.mark.parametrize(("more", "args"), [(', delete_after = "1s"', []), ("", ["--teardown"])])
def test_only_delete_after_and_teardown_pass_a_budget(lameduck, site, env, more, args):
    site.add_pod("web-1", WEB)
    site.add_budget("web-pdb", "web", 1)
    waits_with(lameduck, config(site, ', delete_after = "1h"'), "blocked by budget web-pdb", env=env)
    assert "deletionTimestamp" not in site.pods()["web-1"]["metadata"]
    done = ("done", f"{site.name} drained: 0 pods evicted, 1 deleted past a budget")
    assert run(lameduck, config(site, more), *args, env=env) == done
    assert site.pods() == {}


def test_overlapping_budgets_fail_without_waiting(lameduck, site, env):
    site.add_pod("web-1", WEB)
    site.add_budget("one", "web", 1)
    site.add_budget("two", "web", 1)
    state, detail = run(lameduck, config(site), env=env)
    assert state == "failed" and f"{site.name}/web-1 is under more than one budget" in detail
    assert run(lameduck, config(site, ', delete_after = "500ms"'), env=env)[0] == "done"


def test_a_pod_that_would_be_lost_stops_the_drain_before_any_eviction(lameduck, site, env):
    site.add_pod("web-1")
    site.add_pod("bare", owner=False)
    site.add_pod("cache", volumes=[{"name": "scratch", "emptyDir": {}}])
    site.add_pod("finished", owner=False, phase="Succeeded")
    assert run(lameduck, config(site), env=env) == (
        "failed",
        f"no controller would replace {site.name}/bare: set `force = true`; "
        f"{site.name}/cache would lose emptyDir data: set `delete_emptydir_data = true`",
    )
    assert len(site.pods()) == 4
    assert run(lameduck, config(site, ", force = true, delete_emptydir_data = true"), env=env)[0] == "done"
    assert site.pods() == {}


def test_pod_selector_leaves_the_others(lameduck, site, env):
    site.add_pod("web-1", WEB)
    site.add_pod("bare", owner=False)
    assert run(lameduck, config(site, ', pod_selector = "app=web"'), env=env)[0] == "done"
    assert set(site.pods()) == {"bare"}


def test_it_says_why_a_pod_does_not_end(start_agent, lameduck, cluster, site, env):
    site.add_pod("web-1", {"finalizers": ["example.com/backup"]})
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, f"{site.name}/web-1 held by finalizer example.com/backup")
    dead = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    cluster.api("PATCH", f"/api/v1/nodes/{site.name}/status", dead)
    wait_for_detail(agent, f"cannot end: node {site.name} is not ready")
    assert run(lameduck, config(site, ', skip_wait_for_delete_timeout = "1s"'), env=env)[0] == "done"


def test_a_pod_bound_after_the_cordon_is_evicted_too(start_agent, cluster, site, env):
    site.add_pod("web-1", {"labels": SLOW})
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, "1 pod left")
    site.add_pod("late", phase="Pending")
    cluster.end_pod(site.name, "web-1")
    agent.wait_for_state("drained")
    assert site.pods() == {}


def test_a_controller_that_ignores_the_cordon_does_not_make_it_endless(start_agent, cluster, site, env):
    site.add_workload("deployments", "pinned")
    site.add_pod("web-1", {"labels": SLOW})
    seen = set(until(lambda: len(pods := site.pods()) == 2 and pods))
    agent = begin(start_agent, config(site), env)
    events = f"{site.core}/events?fieldSelector=reason%3DSuccessfulCreate"
    until(lambda: len(cluster.get(events)["items"]) >= 3, what="the pod to be put back twice")
    cluster.end_pod(site.name, "web-1")
    detail = agent.wait_for_state("drained")["steps"][0]["detail"]
    (survivor,) = set(site.pods()) - seen
    assert detail.endswith(f"put back despite the cordon: {site.name}/{survivor}")


@pytest.mark.parametrize("credentials", ["kubelet", "role"])
def test_it_waits_until_the_volumes_of_evicted_pods_are_detached(start_agent, cluster, site, env, credentials):
    site.add_pod("db", volumes=[site.add_claim("data")])
    site.add_pod("daemon", owner=site.add_workload("daemonsets", "logs"), volumes=[site.add_claim("logs")])

    def attachments():
        own = (item for item in cluster.get(ATTACHMENTS)["items"] if item["spec"]["nodeName"] == site.name)
        return {item["spec"]["source"]["persistentVolumeName"]: item["metadata"]["name"] for item in own}

    # The test plays the storage driver.
    names = until(lambda: len(found := attachments()) == 2 and found)
    for name in names.values():
        cluster.api("PATCH", f"{ATTACHMENTS}/{name}", {"metadata": {"finalizers": ["disks.example/attacher"]}})
        cluster.api("PATCH", f"{ATTACHMENTS}/{name}/status", {"status": {"attached": True}})
    node_status = f"/api/v1/nodes/{site.name}/status"
    attached = until(lambda: len(volumes := site.node()["status"].get("volumesAttached", [])) == 2 and volumes)
    cluster.api("PATCH", node_status, {"status": {"volumesInUse": [volume["name"] for volume in attached]}})
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.api("PATCH", node_status, ready)

    if credentials == "kubelet":
        env = {"KUBECONFIG": str(cluster.kubelet_kubeconfig(site.name))}
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, f"1 volume left; data on {site.name} is still attached")
    cluster.api("PATCH", node_status, {"status": {"volumesInUse": None}})
    wait_for_detail(agent, f"data on {site.name} is detaching")
    # The node no longer lists it, so only the step's own record does.
    agent.kill9()
    failing = {"status": {"detachError": {"message": "the disk is busy"}}}
    cluster.api("PATCH", f"{ATTACHMENTS}/{names[f'{site.name}-data']}/status", failing)
    agent.start()
    wait_for_detail(agent, "is failing to detach: the disk is busy")
    if credentials == "role":
        # A new run has no such record.
        agent.cli("undrain", check=True)
        agent.cli("drain", "--no-wait", check=True)
        wait_for_detail(agent, "is failing to detach: the disk is busy")
    cluster.api("PATCH", f"{ATTACHMENTS}/{names[f'{site.name}-data']}", {"metadata": {"finalizers": None}})
    agent.wait_for_state("drained")
    assert set(attachments()) == {f"{site.name}-logs"}


def test_a_pool_is_all_cordoned_first_and_followed_as_it_grows(start_agent, cluster, site, env):
    pool, members = {"eks.amazonaws.com/nodegroup": site.name}, [f"{site.name}-{letter}" for letter in "abc"]
    for name in members[:2]:
        site.add_node(name, **pool)
        site.add_pod(f"on-{name}", {"labels": SLOW}, nodeName=name)
    site.add_pod("outside")
    text = example("kubernetes-pool.toml", {"=workers": f"={site.name}", "[[step]]": '[[step]]\nwhen = ["terminate"]'})
    agent = begin(start_agent, text, env, "--kind", "terminate")
    wait_for_detail(agent, "2 pods left")

    def version(thing):
        return int(thing["metadata"]["resourceVersion"])

    last_cordon = max(version(site.node(name)) for name in members[:2] if site.cordoned(name))
    assert last_cordon < min(version(site.pods()[f"on-{name}"]) for name in members[:2])
    site.add_node(members[2], **pool)
    until(lambda: site.cordoned(members[2]))
    for name in members[:2]:
        cluster.end_pod(site.name, f"on-{name}")
    assert agent.wait_for_state("drained")["steps"][0]["detail"] == "3 nodes drained and deleted: 2 pods evicted"
    assert [site.node(name) for name in members] == [None] * 3
    assert (site.cordoned(), set(site.pods())) == (False, {"outside"})


@pytest.mark.parametrize("others", [0, 1])
def test_a_relabelled_node_is_still_drained_after_a_crash(start_agent, cluster, site, env, others):
    members = [f"{site.name}-{number}" for number in range(1 + others)]
    for name in members:
        site.add_node(name, pool=site.name)
    site.add_pod("db", {"labels": SLOW}, nodeName=members[0])
    agent = begin(start_agent, step(f'kubernetes = {{ selector = "pool={site.name}", missing_ok = true }}'), env)
    wait_for_detail(agent, "1 pod left")
    agent.kill9()
    cluster.api("PATCH", f"/api/v1/nodes/{members[0]}", {"metadata": {"labels": {"pool": "other"}}})
    site.add_pod("late", {"labels": SLOW}, nodeName=members[0])
    agent.start()
    wait_for_detail(agent, "2 pods left")
    for name in ("db", "late"):
        cluster.end_pod(site.name, name)
    agent.wait_for_state("drained")


def test_a_node_that_has_left_the_pool_holds_a_retry_but_not_a_new_run(start_agent, cluster, site, env):
    for name in "ab":
        site.add_node(f"{site.name}-{name}", pool=site.name)
    site.add_pod("bare", owner=False, nodeName=f"{site.name}-a")
    agent = begin(start_agent, step(f'kubernetes = {{ selector = "pool={site.name}" }}'), env)
    agent.wait_for_state("failed")
    cluster.api("PATCH", f"/api/v1/nodes/{site.name}-a", {"metadata": {"labels": {"pool": "other"}}})
    assert agent.cli("drain").returncode == 1
    agent.cli("undrain", check=True)
    agent.cli("drain", check=True)
    assert agent.status()["run"]["steps"][0]["detail"] == f"{site.name}-b drained: 0 pods evicted"


def test_the_node_is_deleted_only_once_the_run_is_a_terminate(start_agent, lameduck, site, env):
    text = config(site, ", delete_node = true, missing_ok = true")
    agent = start_agent(text, env)
    agent.cli("drain", "--kind", "stop", check=True)
    assert site.cordoned()
    agent.cli("drain", "--kind", "terminate", check=True)
    assert site.node() is None
    steps = [(step["name"], step["state"], step["attempts"]) for step in agent.status()["run"]["steps"]]
    assert steps == [("it", "done", 1), ("it (terminate)", "done", 1)]
    assert run(lameduck, text, "--kind", "terminate", env=env)[0] == "done"


def test_what_follows_the_step_follows_the_deletion(lameduck, cluster, site):
    """A kubelet may drain its node, but not delete it."""
    text = config(site, ", delete_node = true") + '[[step]]\nname = "next"\nafter = ["it"]\nrun = "true"'
    env = {"KUBECONFIG": str(cluster.kubelet_kubeconfig(site.name))}
    done = lameduck.run("run", "--json", "--kind", "terminate", "-c", lameduck.config(text), env=env)
    assert [step["state"] for step in json.loads(done.stdout)["steps"]] == ["done", "failed", "skipped"]
    assert run(lameduck, text, "--kind", "stop", env=env)[0] == "done"


def test_more_pods_than_one_page(lameduck, site, env):
    for number in range(260):
        site.add_pod(f"static-{number}", MIRROR, owner=False, phase="Pending")
    site.add_pod("web-1")
    assert run(lameduck, config(site), env=env) == ("done", f"{site.name} drained: 1 pod evicted")


def test_a_node_that_is_back_in_use_is_drained_again(start_agent, cluster, site, env):
    site.add_pod("daemon", owner=site.add_workload("daemonsets", "logs"))
    agent = start_agent(config(site) + WITNESS, env)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    cluster.kubectl("uncordon", site.name)
    assert (drain_and_count(agent), site.cordoned()) == (2, True)
    site.add_pod("web-1")
    assert drain_and_count(agent) == 3 and "web-1" not in site.pods()
    agent.cli("undrain", check=True)
    assert not site.cordoned()


def test_a_node_that_has_registered_again_is_deleted_again(start_agent, cluster, site, env):
    first = '[[step]]\nname = "first"\nrun = "touch done"\ncheck = "test -e done"\n'
    agent = start_agent(first + config(site, ", delete_node = true") + WITNESS, env)
    assert [drain_and_count(agent, "--kind", "terminate") for _ in range(2)] == [1, 1]
    site.add_node(site.name)
    cluster.kubectl("cordon", site.name)
    assert (drain_and_count(agent, "--kind", "terminate"), site.node()) == (2, None)
    # Both parts follow a step that runs again, and find their node gone.
    (agent.config.parent / "done").unlink()
    assert drain_and_count(agent, "--kind", "terminate") == 3


def test_a_node_that_left_the_pool_after_the_drain_is_not_drained_again(start_agent, cluster, site, env):
    moved, kept = f"{site.name}-a", f"{site.name}-b"
    for name in (moved, kept):
        site.add_node(name, pool=site.name)
    agent = start_agent(step(f'kubernetes = {{ selector = "pool={site.name}" }}') + WITNESS, env)
    assert drain_and_count(agent) == 1
    cluster.api("PATCH", f"/api/v1/nodes/{moved}", {"metadata": {"labels": {"pool": "other"}}})
    cluster.kubectl("uncordon", moved, kept)
    site.add_pod("web-1", nodeName=moved)
    assert (drain_and_count(agent), site.cordoned(kept), set(site.pods())) == (2, True, {"web-1"})


@pytest.mark.parametrize(("corrected", "code"), [("right", 0), ("typo", 1)])
def test_a_corrected_step_leaves_alone_the_node_that_it_named_before(start_agent, site, env, corrected, code):
    for name in ("wrong", "right"):
        site.add_node(f"{site.name}-{name}")
    site.add_pod("bare", owner=False, nodeName=f"{site.name}-wrong")
    agent = start_agent(step(f'kubernetes = {{ node = "{site.name}-wrong" }}'), env)
    assert agent.cli("drain").returncode == 1
    agent.reconfigure(step(f'kubernetes = {{ node = "{site.name}-{corrected}", force = true }}'))
    assert agent.cli("drain").returncode == code
    assert "bare" in site.pods()
    agent.cli("undrain", check=True)
    assert not site.cordoned(f"{site.name}-wrong")


def test_every_pod_that_the_scheduler_binds_late_is_evicted(start_agent, cluster, site, env):
    site.add_pod("slow", {"labels": SLOW})
    for name in ("db-0", "db-1"):
        site.add_pod(name, phase="Pending", nodeName=None)
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, "1 pod left")
    # The test plays a scheduler that chose the node before the cordon, and waited for each pod's volume.
    for name in ("db-0", "db-1"):
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": site.name}}
        cluster.api("POST", f"{site.core}/pods/{name}/binding", binding)
        until(lambda name=name: name not in site.pods(), what=f"the eviction of {name}")


def test_a_finished_pod_does_not_excuse_its_volume(start_agent, cluster, site, env):
    site.add_pod("done", owner=False, phase="Succeeded", volumes=[site.add_claim("data")])
    spec = {"attacher": "disks", "nodeName": site.name, "source": {"persistentVolumeName": f"{site.name}-data"}}
    cluster.create(ATTACHMENTS, site.name, {"finalizers": ["disks.example/attacher"]}, spec=spec)
    agent = begin(start_agent, config(site, ', pod_selector = "app=web"'), env)
    wait_for_detail(agent, f"{site.name}-data on {site.name} is detaching")


def test_an_attachment_that_the_node_has_never_listed_is_waited_for(start_agent, cluster, site, env):
    site.add_pod("web", {"labels": SLOW})
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, "1 pod left")
    spec = {"attacher": "ebs.csi.aws.com", "nodeName": site.name, "source": {"persistentVolumeName": "migrated"}}
    cluster.create(ATTACHMENTS, site.name, {"finalizers": ["disks.example/attacher"]}, spec=spec)
    cluster.end_pod(site.name, "web")
    wait_for_detail(agent, f"migrated on {site.name} is detaching")
    cluster.api("DELETE", f"{ATTACHMENTS}/{site.name}")
    cluster.api("PATCH", f"{ATTACHMENTS}/{site.name}", {"metadata": {"finalizers": None}})
    agent.wait_for_state("drained")


def test_pods_that_came_while_somebody_had_lifted_the_cordon_are_evicted(start_agent, cluster, site, env):
    site.add_pod("slow", {"labels": SLOW})
    agent = begin(start_agent, config(site), env)
    wait_for_detail(agent, "1 pod left")
    for name in ("web-1", "web-2"):
        agent.process.signal(signal.SIGSTOP)
        cluster.kubectl("uncordon", site.name)
        site.add_pod(name)
        agent.process.signal(signal.SIGCONT)
        until(lambda: site.cordoned() and set(site.pods()) == {"slow"})
        time.sleep(1)  # A pod's time of creation is in whole seconds.

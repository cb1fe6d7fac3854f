"""`kubernetes_delete`, against a real API server and its real garbage collector."""

import json
import signal

import pytest

from rig.http import Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.servers.kubernetes import SLOW
from rig.wait import until

RELEASE = {"metadata": {"finalizers": None}}


@pytest.fixture
def admin(cluster):
    return {"KUBECONFIG": str(cluster.admin)}


def config(site, *objects):
    return step(f'kubernetes_delete = {{ namespace = "{site.name}", objects = {json.dumps(objects)} }}')


def test_the_eks_example_waits_for_each_object_in_turn(start_agent, lameduck, cluster, site, admin):
    ingress = f"/apis/networking.k8s.io/v1/namespaces/{site.name}/ingresses"
    backend = {"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}}
    cluster.create(ingress, "web", {"finalizers": ["ingress.k8s.aws/resources"]}, spec=backend)
    cluster.create(f"{site.core}/services", "web", spec={"ports": [{"port": 80}]})
    site.add_workload("deployments", "web", SLOW, volumes=[site.add_claim("data")])
    (pod,) = until(site.pods)
    # Marks it as a driver's, which the controller manager then leaves to that driver.
    volume = f"/api/v1/persistentvolumes/{site.name}-data"
    provisioned = {"annotations": {"pv.kubernetes.io/provisioned-by": "disks.example"}}
    cluster.api("PATCH", volume, {"metadata": provisioned})
    text = example("eks-destroy.toml", {'"shop-cluster"': '"test"', '"shop"': f'"{site.name}"'})

    assert run(lameduck, text, env=admin)[0] == "skipped"
    lameduck.run("run", "--dry-run", "--kind", "terminate", "-c", lameduck.config(text), env=admin, check=True)
    assert "deletionTimestamp" not in cluster.get(f"{ingress}/web")["metadata"]

    agent = start_agent(text, admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "ingress/web is held by finalizer ingress.k8s.aws/resources")
    assert "deletionTimestamp" not in cluster.get(f"{site.core}/services/web")["metadata"]
    cluster.api("PATCH", f"{ingress}/web", RELEASE)
    wait_for_detail(agent, f"deployment/web waits for 1 pod, such as {site.name}/{pod}")
    assert "deletionTimestamp" not in cluster.get(f"{site.core}/persistentvolumeclaims/data")["metadata"]
    # Until then its ReplicaSet would replace it.
    until(lambda: "deletionTimestamp" in site.pods()[pod]["metadata"])
    cluster.end_pod(site.name, pod)
    waiting = f"volume {site.name}-data of pvc/data waits for its storage driver"
    wait_for_detail(agent, waiting)
    # Another run, which never saw the claim, waits for its volume too.
    waits_with(lameduck, config(site, "pvc/data"), waiting, "--kind", "terminate", env=admin)
    cluster.api("DELETE", volume)
    assert agent.wait_for_state("drained")["steps"][0]["detail"] == "4 objects deleted"
    again = "0 objects deleted; not found: ingress/web, service/web, deployment/web, pvc/data"
    assert run(lameduck, text, "--kind", "terminate", env=admin) == ("done", again)


def test_a_claim_names_its_user_and_a_retained_volume_stays(start_agent, cluster, site, admin):
    site.add_pod("db", volumes=[site.add_claim("data", "Retain")])
    agent = start_agent(config(site, f"PersistentVolumeClaim/{site.name}/data"), admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, f"finalizer kubernetes.io/pvc-protection; waits for 1 pod, such as {site.name}/db")
    cluster.end_pod(site.name, "db")
    detail = agent.wait_for_state("drained")["steps"][0]["detail"]
    assert detail == f"1 object deleted; volumes retained: {site.name}-data"


def test_a_namespace_names_the_finalizer_inside_it(start_agent, cluster, site, admin):
    cluster.create(f"{site.core}/configmaps", "held", {"finalizers": ["example.com/backup"]})
    agent = start_agent(config(site, f"ns/{site.name}"), admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "example.com/backup")


def is_served(cluster, group):
    """Each level of discovery follows the definition by itself."""
    groups = [it["name"] for it in cluster.get("/apis")["groups"]]
    return [group in groups, bool(cluster.get(f"/apis/{group}/v1"))]


def define_type(cluster, kind, group):
    plural = f"{kind.lower()}s"
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    spec = {"group": group, "scope": "Cluster", "names": {"plural": plural, "kind": kind}, "versions": [version]}
    cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}", spec=spec)
    until(lambda: all(is_served(cluster, group)))


def test_a_custom_type_and_its_definition_can_be_deleted_twice(lameduck, start_agent, cluster, site, admin):
    define_type(cluster, "Pool", "nodes.example")
    cluster.create("/apis/nodes.example/v1/pools", "spot", apiVersion="nodes.example/v1", kind="Pool")
    misspelled = config(site, "pol.nodes.example/spot", "crd/absent.nodes.example")
    assert "has no type" in run(lameduck, misspelled, "--kind", "terminate", env=admin)[1]
    agent = start_agent(config(site, "pool/spot", "crd/pools.nodes.example"), admin)
    agent.cli("drain", "--kind", "terminate", check=True)
    done = agent.status()["run"]["steps"][0]
    assert (done["state"], done["detail"]) == ("done", "2 objects deleted")
    until(lambda: not any(is_served(cluster, "nodes.example")))
    agent.cli("drain", "--kind", "terminate", check=True)
    agent.stop()
    text = config(site, "pools.nodes.example/spot", "crd/pools.nodes.example")
    assert run(lameduck, text, "--kind", "terminate", env=admin)[0] == "done"


def test_a_name_without_a_group_never_comes_to_mean_another_groups_type(lameduck, start_agent, cluster, site, admin):
    for group in ("a.example", "b.example"):
        define_type(cluster, "Door", group)
        cluster.create(f"/apis/{group}/v1/doors", "web", apiVersion=f"{group}/v1", kind="Door")
    text = config(site, "door/web", "crd/doors.a.example")
    agent = start_agent(text, admin)
    agent.cli("drain", "--kind", "terminate", check=True)
    until(lambda: not any(is_served(cluster, "a.example")))
    agent.cli("drain", "--kind", "terminate", check=True)
    agent.stop()
    assert "could be doors.b.example or doors.a.example" in run(lameduck, text, "--kind", "terminate", env=admin)[1]
    assert cluster.get("/apis/b.example/v1/doors/web")


def test_nor_does_a_short_name(lameduck, cluster, site, admin):
    define_type(cluster, "App", "shop.example")
    cluster.create("/apis/shop.example/v1/apps", "web", apiVersion="shop.example/v1", kind="App")
    text = config(site, "app/web", "crd/applications.gone.example")
    assert "could be apps.shop.example or" in run(lameduck, text, "--kind", "terminate", env=admin)[1]
    assert cluster.get("/apis/shop.example/v1/apps/web")


@pytest.mark.parametrize(("kind", "written"), [("Service", "svc/web"), ("Lease", "lease/web")])
def test_a_built_in_type_is_deleted_beside_a_namesake(lameduck, cluster, site, admin, kind, written):
    plural, group = f"{kind.lower()}s", f"{kind.lower()}.example"
    define_type(cluster, kind, group)
    if kind == "Service":
        path, spec = f"{site.core}/services", {"ports": [{"port": 80}]}
    else:
        path, spec = f"/apis/coordination.k8s.io/v1/namespaces/{site.name}/leases", {}
    text = config(site, written, "crd/absent.example", f"crd/{plural}.{group}")
    for _ in range(2):
        cluster.create(path, "web", spec=spec)
        assert run(lameduck, text, "--kind", "terminate", env=admin)[0] == "done"
        assert not cluster.get(f"{path}/web")
        until(lambda: not any(is_served(cluster, group)))


def test_an_object_that_comes_back_is_not_gone(start_agent, cluster, site, admin):
    maps = f"{site.core}/configmaps"
    cluster.create(maps, "managed", {"finalizers": ["example.com/hold"]})
    agent = start_agent(config(site, "cm/managed"), admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "held by finalizer")
    # So that it never sees the gap.
    agent.process.signal(signal.SIGSTOP)
    cluster.api("PATCH", f"{maps}/managed", RELEASE)
    until(lambda: cluster.get(f"{maps}/managed") is None)
    cluster.create(maps, "managed")
    agent.process.signal(signal.SIGCONT)
    assert "something created it again" in agent.wait_for_state("failed")["steps"][0]["detail"]


def test_a_mistake_deletes_nothing(lameduck, cluster, site, admin, env):
    cluster.create(f"{site.core}/configmaps", "first")
    state, detail = run(lameduck, config(site, "cm/first", "deploymnet/web"), "--kind", "terminate", env=admin)
    assert state == "failed" and f"{cluster.url} has no type `deploymnet`" in detail
    state, detail = run(lameduck, config(site, "cm/first"), "--kind", "terminate", env=env)
    assert state == "failed" and f"{cluster.url} refused" in detail and "RBAC" in detail
    assert "deletionTimestamp" not in cluster.get(f"{site.core}/configmaps/first")["metadata"]


@pytest.mark.parametrize(
    ("status", "first"),
    [(429, "/api/v1"), (503, "/api/v1"), (503, "/apis/first.example/v1"), (404, "/apis/first.example/v1")],
)
def test_a_busy_server_does_not_turn_a_type_into_another_groups(lameduck, cluster, cleanup, status, first):
    """A stand-in with Knative's `services` after those of another group."""
    services, nothing = {"resources": [{"name": "services", "kind": "Service", "namespaced": True}]}, {"resources": []}
    groups = [{"name": name, "versions": [{"version": "v1"}]} for name in ("first.example", "serving.knative.dev")]
    replies = {
        "/apis": Reply.json({"groups": groups}),
        "/api/v1": Reply.json(nothing),
        "/apis/serving.knative.dev/v1": Reply.json(services),
    } | {first: Reply.json(services)}
    server = cleanup.enter_context(Server(lambda r: replies.get(r.path, Reply.json({"reason": "NotFound"}, 404))))
    server.inject(Reply(status), when=lambda request: request.path == first)
    env = {"KUBECONFIG": str(cluster.kubeconfig({"token": "any"}, server=server.url))}
    assert (
        run(lameduck, step('kubernetes_delete.objects = ["service/a/b"]'), "--kind", "terminate", env=env)[0] == "done"
    )
    assert server.requests[-1].path == f"{first}/namespaces/a/services/b"


def test_doctor_finds_a_mistyped_name_and_deletes_nothing(lameduck, cluster, site, admin):
    cluster.create(f"{site.core}/configmaps", "first")
    found = lameduck.run("doctor", "-c", lameduck.config(config(site, "cm/first", "cm/typo")), env=admin).stdout
    assert f"1 object to delete at {cluster.url}; not found: cm/typo" in " ".join(found.split())
    assert "deletionTimestamp" not in cluster.get(f"{site.core}/configmaps/first")["metadata"]


def test_an_object_that_was_created_anew_is_deleted_again(start_agent, cluster, site, admin):
    agent = start_agent(config(site, "configmap/settings") + WITNESS, admin)
    for count in (1, 2):
        cluster.create(f"{site.core}/configmaps", "settings")
        assert [drain_and_count(agent, "--kind", "terminate") for _ in range(2)] == [count, count]
        assert cluster.get(f"{site.core}/configmaps/settings") is None


def test_an_object_that_comes_back_while_a_later_one_is_waited_for_fails_the_step(start_agent, cluster, site, admin):
    cluster.create(f"{site.core}/configmaps", "first")
    cluster.create(f"{site.core}/configmaps", "held", {"finalizers": ["example.com/backup"]})
    agent = start_agent(config(site, "configmap/first", "configmap/held"), admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "configmap/held is held")
    cluster.create(f"{site.core}/configmaps", "first")
    cluster.api("PATCH", f"{site.core}/configmaps/held", RELEASE)
    assert "configmap/first exists again" in agent.wait_for_state("failed")["steps"][0]["detail"]


def test_an_object_that_can_no_longer_be_read_does_not_count_as_gone(lameduck, cluster, cleanup):
    """A stand-in that takes away the right to read the first object once the second has been asked for."""
    maps = {"resources": [{"name": "configmaps", "kind": "ConfigMap", "namespaced": True}]}
    replies = {"/apis": Reply.json({"groups": []}), "/api/v1": Reply.json(maps)}

    def answer(request):
        if request.path.endswith("/second"):
            replies[request.path.replace("/second", "/first")] = Reply.json({"reason": "Forbidden"}, 403)
        return replies.get(request.path, Reply.json({"reason": "NotFound"}, 404))

    server = cleanup.enter_context(Server(answer))
    env = {"KUBECONFIG": str(cluster.kubeconfig({"token": "any"}, server=server.url))}
    config = step('kubernetes_delete.objects = ["configmap/a/first", "configmap/a/second"]')
    state, detail = run(lameduck, config, "--kind", "terminate", env=env)
    assert state == "failed" and "refused" in detail


def test_the_pods_of_an_object_that_somebody_has_deleted_already_are_waited_for(start_agent, cluster, site, admin):
    site.add_workload("deployments", "web", SLOW)
    until(site.pods)
    path = f"/apis/apps/v1/namespaces/{site.name}/deployments/web"
    cluster.api("PATCH", path, {"metadata": {"finalizers": ["example.com/cleanup"]}})
    cluster.kubectl("delete", "deployment/web", "-n", site.name, "--wait=false")
    agent = start_agent(config(site, "deployment/web"), admin)
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "example.com/cleanup")
    assert "foregroundDeletion" in cluster.get(path)["metadata"]["finalizers"]

"""A real API server and controller manager, with RBAC and NodeRestriction. The rig plays the kubelets."""

import http.client
import json
import math
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from rig import tools
from rig.certs import Authority, Identity
from rig.process import Argument, Process, free_port
from rig.servers.etcd import Etcd
from rig.wait import TIMEOUT, until

# Not those of DaemonSets and ReplicationControllers, so that these can own pods that a test makes itself.
CONTROLLERS = (
    "deployment,replicaset,garbagecollector,namespace,disruption,"
    "attachdetach,persistentvolume-binder,pvc-protection,pv-protection"
)
# A pod with this label keeps terminating until the test calls `end_pod`.
SLOW = {"slow-to-end": "yes"}
CONTAINERS = [{"name": "main", "image": "none"}]


class ApiError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text}")
        self.status = status


class Kubernetes:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.authority = Authority(directory / "certs")
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        admin = self.authority.issue(common_name="admin", organization="system:masters")
        self.tls = self.authority.client_context(admin)
        self._local = threading.local()
        self._kubeconfigs = 0
        self.admin = self.kubeconfig(certificate(admin))
        with ExitStack() as stack:
            self._start_servers(stack)
            self._start_kubelets(stack)
            self._stack = stack.pop_all()

    def _start_servers(self, stack: ExitStack) -> None:
        etcd = stack.enter_context(Etcd(self.directory / "etcd", flags=("--unsafe-no-fsync",)))
        serving = self.authority.issue()
        flags = {
            "etcd-servers": etcd.url,
            # The cache needs progress notices that etcd 3.4 does not send.
            "watch-cache": "false",
            "allow-privileged": "true",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": serving.cert,
            "tls-private-key-file": serving.key,
            "client-ca-file": self.authority.cert,
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "NodeRestriction",
            "disable-admission-plugins": "ServiceAccount",
            "service-account-issuer": self.url,
            "service-account-key-file": serving.key,
            "service-account-signing-key-file": serving.key,
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        self._run(stack, "kube-apiserver", flags).wait_listening(self.port, timeout=3 * TIMEOUT)

        def ready() -> bool:
            with suppress(ApiError):
                return bool(self.api("GET", "/readyz") == "ok")
            return False

        until(ready, 3 * TIMEOUT, "the API server to be ready", interval=0.2)
        flags = {"kubeconfig": self.admin, "controllers": CONTROLLERS, "leader-elect": "false", "secure-port": 0}
        self._run(stack, "kube-controller-manager", flags | {"pvclaimbinder-sync-period": "1s"})

    def _run(self, stack: ExitStack, name: str, flags: dict[str, Any]) -> Process:
        argv: list[Argument] = [tools.program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        process = Process(argv, self.directory / f"{name}.log")
        stack.callback(process.stop, grace=0)
        return process

    def _start_kubelets(self, stack: ExitStack) -> None:
        """Confirms the end of each terminating pod, as its kubelet would."""
        watch = http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)
        watch.request("GET", "/api/v1/pods?watch=true&timeoutSeconds=86400&labelSelector=!slow-to-end")
        events = watch.getresponse()
        if events.status != 200:
            raise ApiError(events.status, events.read().decode())

        def confirm() -> None:
            with suppress(OSError, http.client.HTTPException, json.JSONDecodeError):
                for event in map(json.loads, events):
                    pod = event["object"]["metadata"]
                    if event["type"] != "DELETED" and pod.get("deletionGracePeriodSeconds"):
                        with suppress(ApiError):
                            self.end_pod(pod["namespace"], pod["name"], pod["uid"])

        threading.Thread(target=confirm, daemon=True).start()
        stack.callback(watch.sock.shutdown, socket.SHUT_RDWR)

    def api(self, method: str, path: str, body: Any = None) -> Any:
        """Calls the API as the administrator, over one connection for each thread."""
        # The server hangs up on a connection that has been idle for 90 s.
        idle, self._local.used = time.monotonic() - getattr(self._local, "used", -math.inf), time.monotonic()
        if idle > 30:
            self._local.connection = http.client.HTTPSConnection(
                "127.0.0.1", self.port, context=self.tls, timeout=TIMEOUT
            )
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        self._local.connection.request(method, path, None if body is None else json.dumps(body), {"Content-Type": kind})
        reply = self._local.connection.getresponse()
        text = reply.read().decode()
        if reply.status >= 300:
            raise ApiError(reply.status, text)
        return json.loads(text) if text.startswith("{") else text

    def get(self, path: str) -> Any:
        """The object, or None."""
        try:
            return self.api("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    def create(self, path: str, name: str, metadata: dict[str, Any] | None = None, **fields: Any) -> Any:
        return self.api("POST", path, {"metadata": {"name": name, **(metadata or {})}, **fields})

    def end_pod(self, namespace: str, name: str, uid: str | None = None) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        self.api("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}", options)

    def kubectl(self, *args: Argument) -> str:
        argv = [str(part) for part in (tools.program("kubectl"), "--kubeconfig", self.admin, *args)]
        env = tools.environment(self.directory)
        return subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=240).stdout

    def kubeconfig(self, user: dict[str, Any], **cluster: Any) -> Path:
        """A new file with these credentials. `cluster` holds more keys, or replaces some."""
        cluster = {"server": self.url, "certificate-authority": str(self.authority.cert), **cluster}
        self._kubeconfigs += 1
        file = self.directory / f"kubeconfig-{self._kubeconfigs}"
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        file.write_text(json.dumps(settings, indent=1))
        return file

    def kubelet_kubeconfig(self, node: str) -> Path:
        """As a kubelet has it: the certificate and its key in one file."""
        identity = self.authority.issue(common_name=f"system:node:{node}", organization="system:nodes")
        identity.key.write_text(identity.cert.read_text() + identity.key.read_text())
        return self.kubeconfig(certificate(Identity(identity.key, identity.key)))

    def wait_allowed(self, user: str, *groups: str) -> None:
        """Waits until a new role and binding, which let them patch nodes, have reached the authorizer."""
        spec = {"user": user, "groups": groups, "resourceAttributes": {"verb": "patch", "resource": "nodes"}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: self.api("POST", path, {"spec": spec})["status"]["allowed"], what=f"the role of {user}")

    def token(self, namespace: str, account: str) -> str:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return str(self.api("POST", path, {"spec": {}})["status"]["token"])

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def certificate(identity: Identity) -> dict[str, str]:
    return {"client-certificate": str(identity.cert), "client-key": str(identity.key)}


class Site:
    """A namespace and a node of the same name: one test's part of a shared cluster."""

    def __init__(self, cluster: Kubernetes, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.core = f"/api/v1/namespaces/{name}"
        self.apps = f"/apis/apps/v1/namespaces/{name}"
        cluster.create("/api/v1/namespaces", name)
        self.add_node(name)
        self._owner = cluster.create(f"{self.core}/replicationcontrollers", "owner", spec={"template": _template("rc")})

    def add_node(self, name: str, **labels: str) -> None:
        annotations = {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
        self.cluster.create("/api/v1/nodes", name, {"labels": labels, "annotations": annotations})

    def node(self, name: str = "") -> Any:
        return self.cluster.get(f"/api/v1/nodes/{name or self.name}")

    def cordoned(self, name: str = "") -> bool:
        return bool(self.node(name)["spec"].get("unschedulable"))

    def add_pod(
        self, name: str, metadata: dict[str, Any] | None = None, owner: Any = None, phase: str = "Running", **spec: Any
    ) -> None:
        """A pod on the node, which a controller owns unless `owner` is False.

        During a drain add only a `Pending` one: any other takes a second call, by which time it may be gone.
        """
        owner = self._owner if owner is None else owner
        metadata = dict(metadata or {})
        if owner:
            reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
            metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
        spec = {"nodeName": self.name, "containers": CONTAINERS, **spec}
        self.cluster.create(f"{self.core}/pods", name, metadata, spec=spec)
        if phase == "Pending":
            return
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}
        self.cluster.api("PATCH", f"{self.core}/pods/{name}/status", {"status": status})

    def pods(self) -> dict[str, Any]:
        return {pod["metadata"]["name"]: pod for pod in self.cluster.api("GET", f"{self.core}/pods")["items"]}

    def add_workload(self, plural: str, name: str, labels: dict[str, str] | None = None, **pod: Any) -> Any:
        """A DaemonSet, or a Deployment whose one pod is pinned to the node."""
        template = _template(name, labels, nodeName=self.name, **pod)
        spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
        return self.cluster.create(f"{self.apps}/{plural}", name, spec=spec)

    def add_budget(self, name: str, app: str, min_available: int) -> None:
        """Returns once the controller has counted that many healthy pods for it."""
        path = f"/apis/policy/v1/namespaces/{self.name}/poddisruptionbudgets"
        self.cluster.create(path, name, spec={"minAvailable": min_available, "selector": {"matchLabels": {"app": app}}})
        until(lambda: self.cluster.get(f"{path}/{name}")["status"]["currentHealthy"] >= min_available, what="a budget")

    def add_claim(self, name: str, policy: str = "Delete") -> dict[str, Any]:
        """Binds a claim to the CSI volume `SITE-NAME`, and returns the entry for a pod's `volumes`."""
        volume, size = f"{self.name}-{name}", {"storage": "1Gi"}
        shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        source = {"csi": {"driver": "disks.example", "volumeHandle": f"groups/{volume}/disks/data"}}
        claim = {"claimRef": {"namespace": self.name, "name": name}, "persistentVolumeReclaimPolicy": policy}
        self.cluster.create("/api/v1/persistentvolumes", volume, spec={"capacity": size, **shared, **source, **claim})
        claims = f"{self.core}/persistentvolumeclaims"
        self.cluster.create(claims, name, spec={"resources": {"requests": size}, "volumeName": volume, **shared})
        until(lambda: self.cluster.get(f"{claims}/{name}")["status"].get("phase") == "Bound", what="a claim to bind")
        return {"name": name, "persistentVolumeClaim": {"claimName": name}}


def _template(app: str, labels: dict[str, str] | None = None, **spec: Any) -> dict[str, Any]:
    return {"metadata": {"labels": {"app": app, **(labels or {})}}, "spec": {"containers": CONTAINERS, **spec}}

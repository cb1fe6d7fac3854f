"""One cluster for each file, and a namespace and node for each test."""

import itertools

import pytest

from rig.paths import PROJECT
from rig.servers.kubernetes import Kubernetes, Site

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def site(cluster):
    return Site(cluster, f"shop-{next(NUMBERS)}")


@pytest.fixture(scope="module")
def token(cluster):
    """Has only the role that config/ ships."""
    cluster.kubectl("create", "--validate=false", "-f", PROJECT / "config/kubernetes-rbac.yaml")
    cluster.wait_allowed("system:serviceaccount:kube-system:lameduck")
    return cluster.token("kube-system", "lameduck")


@pytest.fixture(scope="module")
def env(cluster, token):
    return {"KUBECONFIG": str(cluster.kubeconfig({"token": token}))}

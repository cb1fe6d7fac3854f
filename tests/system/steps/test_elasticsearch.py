"""`elasticsearch`, against real OpenSearch. A proxy in front adds what this build lacks: TLS and passwords."""

import base64
import random
import threading

import pytest

from rig.http import Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.servers import forward
from rig.servers.opensearch import OpenSearch
from rig.wait import until

KEY = "cluster.routing.allocation.exclude._id"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with OpenSearch(tmp_path_factory.mktemp("opensearch"), ("a", "b", "c")) as cluster:
        yield cluster


@pytest.fixture
def cluster(servers):
    servers.api("DELETE", "/*")
    servers.api("PUT", "/_cluster/settings", {"persistent": {KEY: None}, "transient": {KEY: None}})
    return servers


def add_index(cluster, shards, replicas):
    cluster.api("PUT", "/logs", {"settings": {"number_of_shards": shards, "number_of_replicas": replicas}})
    cluster.api("POST", "/logs/_bulk?refresh", b'{"index":{}}\n{"line":"text"}\n' * 100)
    cluster.api("GET", "/_cluster/health?wait_for_status=green&wait_for_no_relocating_shards&timeout=50s")


def excluded(cluster, layer="persistent"):
    names = {id: name for name, id in cluster.ids().items()}
    entries = cluster.api("GET", "/_cluster/settings?flat_settings")[layer].get(KEY, "")
    return sorted(names.get(entry, entry) for entry in entries.split(",") if entry)


def config(address, more="", *keys):
    return step(f'elasticsearch = {{ address = "{address}"{more} }}', *keys)


@slow
def test_the_example_empties_its_own_node_and_can_repeat(lameduck, cluster, cleanup, authority):
    def guard(request):
        expected = "Basic " + base64.b64encode("lameduck:pä$$ word".encode()).decode()
        return forward(cluster.urls["b"], request) if request.headers["Authorization"] == expected else Reply(401)

    add_index(cluster, 3, 1)
    replacements = {
        "https://localhost:9200": cleanup.enter_context(Server(guard, tls=authority.server_context())).url,
        "/etc/lameduck/elasticsearch.password": lameduck.write("password", "pä$$ word\n"),
        "/etc/elasticsearch/certs/http_ca.crt": authority.cert,
    }
    text = example("elasticsearch.toml", replacements)
    lameduck.run("run", "--dry-run", "--kind", "terminate", "-c", lameduck.config(text), check=True)
    assert excluded(cluster) == []
    for _ in range(2):
        assert run(lameduck, text, "--kind", "terminate") == ("done", "b is excluded and holds no shard")
    assert (cluster.shards(), excluded(cluster)) == ({"a": 3, "b": 0, "c": 3}, ["b"])
    assert cluster.api("GET", "/logs/_count")["count"] == 100


@slow
def test_it_says_why_shards_stay_and_undoes_only_its_own_entry(start_agent, cluster):
    add_index(cluster, 1, 2)
    cluster.api("PUT", "/_cluster/settings", {"persistent": {KEY: "old"}, "transient": {KEY: "older"}})
    agent = start_agent(config(cluster.url, ', node = "c"'))
    agent.cli("drain", "--no-wait", check=True)
    detail = wait_for_detail(agent, "1 shard left; logs[0] cannot move to ")["detail"]
    assert "a copy of this shard is already allocated to this node" in detail
    agent.kill9()
    agent.start()
    cluster.api("PUT", "/logs/_settings", {"number_of_replicas": 1})
    agent.wait_for_state("drained")
    assert (cluster.shards()["c"], excluded(cluster, "transient")) == (0, ["c", "older"])
    agent.cli("undrain", check=True)
    assert (excluded(cluster), excluded(cluster, "transient")) == (["old"], ["older"])


@slow
def test_doctor_counts_shards_and_changes_nothing(lameduck, cluster):
    add_index(cluster, 1, 2)
    found = lameduck.run("doctor", "-c", lameduck.config(config(cluster.url))).stdout
    assert f"a at {cluster.url}: 1 shard to move" in " ".join(found.split())
    assert excluded(cluster) == []


@slow
def test_an_operators_exclusion_stays(start_agent, cluster):
    cluster.api("PUT", "/_cluster/settings", {"persistent": {KEY: cluster.ids()["b"]}})
    agent = start_agent(config(cluster.urls["b"]))
    agent.cli("drain", check=True)
    agent.cli("undrain", check=True)
    assert excluded(cluster) == ["b"]


@slow
def test_undo_leaves_a_hidden_list_as_it_was(start_agent, cluster):
    before = {"persistent": {KEY: cluster.ids()["b"]}, "transient": {KEY: ""}}
    cluster.api("PUT", "/_cluster/settings", before)
    agent = start_agent(config(cluster.urls["b"]))
    agent.cli("drain", check=True)
    assert excluded(cluster, "transient") == ["b"]
    agent.cli("undrain", check=True)
    assert cluster.api("GET", "/_cluster/settings?flat_settings") == before


@slow
def test_a_shard_on_its_way_to_the_node_counts(start_agent, cluster, cleanup):
    def limit_recovery(rate):
        limits = {"indices.recovery.max_bytes_per_sec": rate, "indices.recovery.chunk_size": rate}
        cluster.api("PUT", "/_cluster/settings", {"persistent": limits})

    add_index(cluster, 1, 0)
    # Only flushed files are throttled. These would take minutes.
    cluster.api("POST", "/logs/_doc", {"line": random.Random(0).randbytes(1 << 20).hex()})
    cluster.api("POST", "/logs/_flush")
    source, target, _ = sorted("abc", key=cluster.shards().get, reverse=True)
    cleanup.callback(limit_recovery, None)
    limit_recovery("8kb")
    move = {"index": "logs", "shard": 0, "from_node": source, "to_node": target}
    cluster.api("POST", "/_cluster/reroute", {"commands": [{"move": move}]})
    agent = start_agent(config(cluster.urls[target]))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 shard left; 1 moving")
    assert cluster.shards()[target] == 0
    limit_recovery(None)
    agent.wait_for_state("drained")
    assert (cluster.shards()[target], cluster.api("GET", "/_cluster/health")["relocating_shards"]) == (0, 0)


@slow
def test_two_nodes_that_write_at_once_both_end_up_excluded(start_agent, cluster, cleanup):
    add_index(cluster, 3, 0)
    both, writes = threading.Barrier(2), []

    def collide(request):
        """Holds the first write until the second comes, so that each is based on the empty list."""
        if request.method == "PUT":
            writes.append(request.json()["persistent"][KEY])
            if len(writes) <= 2:
                both.wait(60)
        return forward(cluster.url, request)

    proxy = cleanup.enter_context(Server(collide))
    agents = [start_agent(config(proxy.url, f', node = "{name}"')) for name in "bc"]
    for agent in agents:
        agent.cli("drain", "--no-wait", check=True)
    for agent in agents:
        agent.wait_for_state("drained")
    assert ["," in write for write in writes[:2]] == [False, False]
    assert (cluster.shards(), excluded(cluster)) == ({"a": 3, "b": 0, "c": 0}, ["b", "c"])
    assert [undrain.wait() for undrain in [agent.spawn("undrain") for agent in agents]] == [0, 0]
    assert excluded(cluster) == []


@slow
@pytest.mark.parametrize("name", ["typo", "*"])
def test_a_wrong_node_is_no_empty_node(lameduck, cluster, name):
    state, detail = run(lameduck, config(cluster.url, f', node = "{name}"'))
    assert state == "failed" and f"{cluster.url} has no node `{name}`; set `node` to one of: " in detail


@slow
def test_a_node_with_the_only_files_of_an_unassigned_shard_is_no_empty_node(start_agent, lameduck, cluster, cleanup):
    settings = {"number_of_replicas": 0, "routing.allocation.require._name": "b", "allocation.max_retries": 1}
    cluster.api("PUT", "/logs", {"settings": settings})
    cluster.api("POST", "/logs/_doc?refresh", {"line": "text"})
    cluster.api("POST", "/logs/_close?wait_for_active_shards=1")
    for file in cluster.translogs("b"):
        # The server trims old ones meanwhile.
        file.unlink(missing_ok=True)
    cluster.api("POST", "/logs/_open?wait_for_active_shards=0")
    until(lambda: cluster.shards().get("UNASSIGNED") and cluster.shards()["b"] == 0)

    def hide_logs(request):
        """As for credentials without that index: a wildcard leaves it out, and its name is refused."""
        if request.path == "/_shard_stores":
            return Reply.json({"indices": {}})
        return Reply(403) if request.path.startswith("/logs/") else forward(cluster.url, request)

    state, detail = run(lameduck, config(cleanup.enter_context(Server(hide_logs)).url, ', node = "b"'))
    assert state == "failed" and "`monitor` on every index" in detail

    assert run(lameduck, config(cluster.url, ', node = "c"'))[0] == "done"
    agent = start_agent(config(cluster.url, ', node = "b"'))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "logs[0] has no working copy, and its data is on b")
    cluster.api("DELETE", "/logs")
    agent.wait_for_state("drained")


@slow
def test_a_node_whose_exclusion_was_lifted_is_emptied_again_and_may_then_leave(start_agent, cluster):
    add_index(cluster, 3, 0)
    agent = start_agent(config(cluster.url, ', node = "c"') + WITNESS)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    cluster.api("PUT", "/_cluster/settings", {"persistent": {KEY: None}})
    until(lambda: cluster.shards()["c"])
    assert (drain_and_count(agent), cluster.shards()["c"], excluded(cluster)) == (2, 0, ["c"])
    cluster.processes["c"].kill9()
    try:
        until(lambda: set(cluster.ids()) == {"a", "b"})
        assert drain_and_count(agent) == 2
    finally:
        cluster.start("c")
        until(lambda: len(cluster.ids()) == 3, 120, interval=0.5)
    agent.cli("undrain", check=True)
    assert excluded(cluster) == []


@slow
def test_undo_waits_until_a_restarted_cluster_has_its_settings_back(start_agent, cluster):
    agent = start_agent(config(cluster.url))
    agent.cli("drain", check=True)
    for name in "ac":
        cluster.processes[name].kill9()
    cluster.start("a", "-Egateway.recover_after_data_nodes=3")
    until(lambda: len(cluster.ids()) == 2, 120, interval=0.5)
    assert excluded(cluster) == []
    undrain = agent.spawn("undrain")
    try:
        until(lambda: "has not recovered its state" in agent.status()["run"]["steps"][0]["detail"], interval=0.2)
    finally:
        cluster.start("c")
        until(lambda: len(cluster.ids()) == 3, 120, interval=0.5)
    assert (undrain.wait(), excluded(cluster)) == (0, [])


@slow
def test_a_node_that_dies_with_its_shards_is_no_empty_node(start_agent, cluster):
    """Last, since the node stays dead."""
    add_index(cluster, 1, 2)
    agent = start_agent(config(cluster.url, ', node = "c"'))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 shard left")
    cluster.processes["c"].kill9()
    until(lambda: "c" not in cluster.ids())
    wait_for_detail(agent, "c left the cluster before it was empty")


@pytest.mark.parametrize(
    ("env", "header"),
    [
        ({"ELASTICSEARCH_API_KEY": "a2V5LXRleHQ="}, "ApiKey a2V5LXRleHQ="),
        ({"OPENSEARCH_USERNAME": "admin", "OPENSEARCH_PASSWORD": "hunter2"}, "Basic YWRtaW46aHVudGVyMg=="),
    ],
)
def test_refused_credentials_are_not_shown(lameduck, cleanup, env, header):
    server = cleanup.enter_context(Server(lambda request: Reply(401, f"bad: {request.headers['Authorization']}")))
    state, detail = run(lameduck, step("elasticsearch = {}"), env={"ELASTICSEARCH_URL": server.url, **env})
    assert [request.headers["Authorization"] for request in server.requests] == [header]
    assert state == "failed" and f"{server.url} refused the credentials" in detail and "`password_file`" in detail
    assert header.split()[1] not in detail


def test_an_unreachable_server(lameduck):
    url = f"http://127.0.0.1:{free_port()}"
    assert "set `address`" in waits_with(lameduck, config(url), f"cannot reach {url}")


@slow
def test_a_step_that_is_corrected_to_another_node_lifts_the_first_exclusion(start_agent, cluster):
    add_index(cluster, shards=1, replicas=2)
    agent = start_agent(config(cluster.url, ', node = "a"', 'timeout = "3s"'))
    assert (agent.cli("drain").returncode, excluded(cluster)) == (1, ["a"])
    agent.reconfigure(config(cluster.url, ', node = "b"', 'timeout = "3s"'))
    assert (agent.cli("drain").returncode, excluded(cluster)) == (1, ["b"])

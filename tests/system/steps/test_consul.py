"""`consul`, against real Consul with ACLs."""

import itertools
import json

import pytest

from rig.certs import Authority
from rig.http import DROP, Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.servers import forward
from rig.servers.consul import Consul
from rig.wait import until

NUMBERS = itertools.count()
# The policy in docs/steps/consul.md.
POLICY = """
agent "{node}" {{ policy = "write" }}
node "{node}" {{ policy = "write" }}
service_prefix "web" {{ policy = "write" }}
"""


@pytest.fixture(scope="module")
def consul(tmp_path_factory):
    directory = tmp_path_factory.mktemp("consul")
    with Consul(directory, acl=True, authority=Authority(directory / "certs")) as consul:
        yield consul


@pytest.fixture
def node(consul):
    node = consul.add_client(f"web-{next(NUMBERS)}")
    for id, name in (("web-a", "web"), ("web-b", "web"), ("db", "db")):
        node.api("PUT", "/v1/agent/service/register", {"ID": id, "Name": name})
    until(lambda: len(services(consul, node)) == 3)
    yield node
    node.process.stop(grace=0)


@pytest.fixture
def env(consul, node):
    token = consul.create_token(POLICY.format(node=node.name))
    return {"CONSUL_HTTP_ADDR": f"127.0.0.1:{node.port}", "CONSUL_HTTP_TOKEN": token}


def services(consul, node):
    return set(consul.api("GET", f"/v1/catalog/node/{node.name}")["Services"])


def flags(consul, node):
    """The notes of the maintenance flags that the servers know of, by service."""
    checks = consul.api("GET", f"/v1/health/node/{node.name}")
    return {check["ServiceID"]: check["Notes"] for check in checks if "maintenance" in check["CheckID"]}


def test_the_example_leaves_only_on_terminate(lameduck, consul, node, env):
    token = lameduck.write("token", env["CONSUL_HTTP_TOKEN"] + "\r\n")
    text = example("consul.toml", {"127.0.0.1:8500": f"127.0.0.1:{node.port}", "/etc/lameduck/consul.token": token})
    lameduck.run("run", "--dry-run", "--kind", "terminate", "-c", lameduck.config(text), check=True)
    assert flags(consul, node) == {}
    assert run(lameduck, text)[0] == "skipped"
    assert set(flags(consul, node)) == {""} and node.process.running
    assert run(lameduck, text, "--kind", "terminate") == ("done", f"the agent at {node.url} has left")
    assert node.process.wait() == 0
    left = 3
    until(lambda: {m["Name"]: m["Status"] for m in consul.api("GET", "/v1/agent/members")}[node.name] == left)


def test_an_agent_that_is_cut_off_leaves_only_for_a_teardown(lameduck, tmp_path, cleanup):
    consul = cleanup.enter_context(Consul(tmp_path / "own"))
    node = consul.add_client("web-1")
    consul.servers[0].kill()
    text = step(f'consul = {{ action = "leave", address = "{node.url}" }}')
    assert run(lameduck, text + 'timeout = "3s"', "--kind", "terminate")[0] == "timed_out" and node.process.running
    assert run(lameduck, text, "--kind", "terminate", "--teardown")[0] == "done"


def test_undo_waits_for_an_agent_that_is_still_starting(start_agent, consul, node, env):
    agent = start_agent(step("consul = {}"), env)
    agent.cli("drain", check=True)
    assert set(flags(consul, node)) == {""}
    node.kill()
    undrain = agent.spawn("undrain")
    until(lambda: f"cannot reach {node.url}" in agent.status()["run"]["steps"][0]["detail"], interval=0.2)
    node.start()
    node.wait_ready()
    assert undrain.wait() == 0
    until(lambda: flags(consul, node) == {})
    assert "_node_maintenance" not in node.api("GET", "/v1/agent/checks")


def test_an_operators_flags_stay(start_agent, consul, node, env):
    node.api("PUT", "/v1/agent/service/maintenance/web-a?enable=true&reason=before")
    agent = start_agent(step('consul = { service = "web" }') + '[[step]]\nname = "node"\nconsul = {}', env)
    agent.cli("drain", check=True)
    assert set(flags(consul, node)) == {"web-a", "web-b", ""}
    node.api("PUT", "/v1/agent/maintenance?enable=false")
    node.api("PUT", "/v1/agent/maintenance?enable=true&reason=anew")
    agent.cli("undrain", check=True)
    until(lambda: flags(consul, node) == {"web-a": "before", "": "anew"})


def test_it_is_not_done_until_the_servers_know(start_agent, tmp_path):
    with Consul(tmp_path / "consul") as consul:
        node = consul.add_client(performance={"rpc_hold_timeout": "100ms"})
        consul.servers[0].kill()
        agent = start_agent(step(f'consul = {{ address = "{node.url}" }}'))
        agent.cli("drain", "--no-wait", check=True)
        wait_for_detail(agent, f"{node.url} answered 500")
        assert "_node_maintenance" in node.api("GET", "/v1/agent/checks")
        consul.servers[0].start()
        agent.wait_for_state("drained")
        assert set(flags(consul, node)) == {""}


def test_deregister_takes_an_id_or_a_name_and_can_repeat(lameduck, consul, node, env):
    def deregister(service, kind="terminate"):
        text = step(f'consul = {{ action = "deregister", service = "{service}" }}')
        return run(lameduck, text, "--kind", kind, env=env)

    assert deregister("web", "stop")[0] == "skipped"
    assert deregister("web-a") == ("done", f"deregistered web-a from {node.name}")
    assert services(consul, node) == {"web-b", "db"}
    assert deregister("web") == ("done", f"deregistered web-b from {node.name}")
    assert deregister("web") == ("done", f"{node.name} at {node.url} has no service `web`")
    assert deregister("web-a")[0] == "done"
    # The token cannot see it, which must not pass for its absence.
    state, detail = deregister("db")
    assert state == "failed" and "refused the credentials" in detail
    assert services(consul, node) == {"db"}


def test_an_agent_that_a_balancer_chose_is_left_alone(lameduck, consul, node, env):
    # As a proxy, the agent answers for any name.
    env = env | {"HTTP_PROXY": node.url, "CONSUL_HTTP_ADDR": "consul.invalid"}
    state, detail = run(lameduck, step('consul = { action = "leave" }'), "--kind", "terminate", env=env)
    assert state == "failed" and f"may be a balancer, which led to `{node.name}` by chance" in detail
    assert run(lameduck, step(f'consul = {{ node = "{node.name}" }}'), env=env)[0] == "done"


def test_mistakes_name_the_address_and_the_fix(lameduck, consul, node, env):
    def fails(table, **more):
        state, detail = run(lameduck, step(f"consul = {table}"), "--kind", "terminate", env=env | more)
        assert state == "failed" and node.url in detail
        return detail

    unknown = "0e0e0e0e-0000-4000-8000-000000000000"
    detail = fails("{}", CONSUL_HTTP_TOKEN=unknown)
    assert "set `token_file` or CONSUL_HTTP_TOKEN" in detail and unknown not in detail
    assert "refused the credentials" in fails('{ action = "deregister", service = "web" }', CONSUL_HTTP_TOKEN="")
    assert f"is on `{node.name}`, not `other`" in fails('{ action = "leave", node = "other" }')
    assert "has no service `wbe`" in fails('{ service = "wbe" }', CONSUL_HTTP_TOKEN=consul.token)
    assert node.process.running and flags(consul, node) == {}


@pytest.mark.parametrize("action", ["maintenance", "leave"])
def test_an_agent_that_was_never_reached_has_not_left(lameduck, action):
    url = f"http://127.0.0.1:{free_port()}"
    text = step(f'consul = {{ action = "{action}", address = "{url}" }}')
    assert "CONSUL_HTTP_ADDR" in waits_with(lameduck, text, f"cannot reach {url}", "--kind", "terminate")


@pytest.mark.parametrize(
    ("answer", "has_left"), [(DROP, True), (Reply(500, "no"), False), (Reply(200, "<html>"), False)]
)
def test_an_agent_that_exits_has_left_unless_it_declined_to(start_agent, cleanup, answer, has_left):
    """A stand-in, which cannot be identified a second time."""
    itself = Reply.json({"Config": {"NodeName": "web"}})
    server = cleanup.enter_context(Server(lambda r: answer if r.method == "PUT" else Reply(503), port=free_port()))
    server.inject(itself)
    server.inject(Reply.json("10.0.0.1:8300"), when=lambda request: request.path == "/v1/status/leader")
    agent = start_agent(step(f'consul = {{ action = "leave", address = "{server.url}" }}'))
    agent.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    wait_for_detail(agent, "answered 503")
    server.close()
    if has_left:
        agent.wait_for_state("drained")
    else:
        wait_for_detail(agent, "Connection refused")


def test_mutual_tls_from_the_usual_variables(lameduck, consul, node, env):
    identity = consul.authority.issue()
    env |= {
        "CONSUL_HTTP_ADDR": node.https_url.removeprefix("https://"),
        "CONSUL_HTTP_SSL": "true",
        "CONSUL_CACERT": str(consul.authority.cert),
        "CONSUL_CLIENT_CERT": str(identity.cert),
        "CONSUL_CLIENT_KEY": str(identity.key),
    }
    state, detail = run(lameduck, step("consul = {}"), env=env | {"CONSUL_TLS_SERVER_NAME": "other.example"})
    assert state == "failed" and f"TLS with {node.https_url} failed" in detail
    assert run(lameduck, step("consul = {}"), env=env) == ("done", f"{node.name} in maintenance")
    env["CONSUL_HTTP_ADDR"] = node.https_url.replace("https", "http")
    assert run(lameduck, step("consul = {}"), env=env)[0] == "done"


def test_a_unix_socket(lameduck, consul):
    path = lameduck.runtime_dir / "consul.sock"
    node = consul.add_client("on-socket", addresses={"http": f"127.0.0.1 unix://{path}"})
    text = step(f'consul = {{ address = "unix://{path}" }}')
    assert run(lameduck, text, env={"CONSUL_HTTP_TOKEN": consul.token}) == ("done", "on-socket in maintenance")
    assert set(flags(consul, node)) == {""}


def test_doctor_finds_a_mistyped_service(lameduck, node, env):
    def doctor(service):
        text = step(f'consul = {{ action = "deregister", service = "{service}" }}')
        return " ".join(lameduck.run("doctor", "-c", lameduck.config(text), env=env).stdout.split())

    assert f"{node.name} at {node.url} has web-a, web-b" in doctor("web")
    assert "has no service `webb`" in doctor("webb")


def test_maintenance_that_was_lifted_by_hand_is_set_again(start_agent, consul, node, env):
    agent = start_agent(step('consul = { service = "web" }') + WITNESS, env)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    node.api("PUT", "/v1/agent/service/maintenance/web-b?enable=false")
    assert (drain_and_count(agent), set(flags(consul, node))) == (2, {"web-a", "web-b"})
    agent.cli("undrain", check=True)
    until(lambda: flags(consul, node) == {})


def test_a_service_that_a_later_step_deregistered_needs_no_maintenance(start_agent, consul, node, env):
    deregister = '[[step]]\nname = "remove"\nconsul = { action = "deregister", service = "web" }\n'
    agent = start_agent(step('consul = { service = "web" }') + deregister + WITNESS, env)
    assert [drain_and_count(agent, "--kind", "terminate") for _ in range(2)] == [1, 1]
    node.api("PUT", "/v1/agent/service/register", {"ID": "web-a", "Name": "web"})
    node.api("PUT", "/v1/agent/service/maintenance/web-a?enable=true")
    assert (drain_and_count(agent, "--kind", "terminate"), services(consul, node)) == (2, {"db"})


def test_an_agent_that_has_left_is_silent_until_it_is_started_again(start_agent, node, env):
    agent = start_agent(step("consul = {}") + '[[step]]\nname = "leave"\nconsul.action = "leave"\n' + WITNESS, env)
    assert (drain_and_count(agent, "--kind", "terminate"), node.process.wait()) == (1, 0)
    assert drain_and_count(agent, "--kind", "terminate") == 1
    node.start()
    node.wait_ready()
    assert (drain_and_count(agent, "--kind", "terminate"), node.process.wait()) == (2, 0)


def test_a_missing_socket_is_silence(start_agent, lameduck, consul):
    path = lameduck.runtime_dir / "consul.sock"
    node = consul.add_client("stopped-on-socket", addresses={"http": f"127.0.0.1 unix://{path}"})
    text = step(f'consul = {{ address = "unix://{path}" }}') + WITNESS
    agent = start_agent(text, {"CONSUL_HTTP_TOKEN": consul.token})
    assert drain_and_count(agent) == 1
    node.kill()
    path.unlink()
    assert drain_and_count(agent) == 1


def test_a_name_matches_in_any_case(lameduck, consul, node, env):
    node.api("PUT", "/v1/agent/service/register", {"ID": "shouting", "Name": "web-UI"})
    config = lameduck.config(step('consul = { action = "deregister", service = "web-ui" }'))
    lameduck.run("run", "-c", config, "--kind", "terminate", env=env, check=True)
    assert services(consul, node) == {"db", "web-a", "web-b"}


def in_front_of(node, env, cleanup):
    return cleanup.enter_context(Server(lambda it: forward(node.url, it, {"X-Consul-Token": env["CONSUL_HTTP_TOKEN"]})))


def test_one_failed_look_does_not_hide_a_service_that_the_token_cannot_read(lameduck, node, env, cleanup):
    front = in_front_of(node, env, cleanup)
    front.inject(Reply(500), when=lambda it: it.path == "/v1/agent/service/db")
    front.inject(Reply(429), when=lambda it: "/health/service/" in it.path)
    text = step(f'consul = {{ action = "deregister", service = "db", address = "{front.url}" }}')
    state, detail = run(lameduck, text, "--kind", "terminate")
    assert state == "failed" and "403" in detail


def test_the_undo_reads_back_that_the_flag_is_gone(start_agent, consul, node, env, cleanup):
    front = in_front_of(node, env, cleanup)
    agent = start_agent(step(f'consul = {{ address = "{front.url}" }}'))
    agent.cli("drain", check=True)
    front.inject(Reply(404), when=lambda it: it.query.get("enable") == "false")
    agent.cli("undrain", check=True)
    assert "_node_maintenance" not in node.api("GET", "/v1/agent/checks")


def test_maintenance_takes_a_service_out_of_the_mesh_too(lameduck, consul, node, env):
    own_check = {"Checks": [{"Name": "up", "TTL": "10m", "Status": "passing"}]}
    for name, sidecar in [("web-mesh", own_check), ("web-aliased", {})]:
        node.api("PUT", "/v1/agent/service/register", {"Name": name, "Port": 1, "Connect": {"SidecarService": sidecar}})
    until(lambda: consul.api("GET", "/v1/health/connect/web-mesh?passing"))
    for name in ("web-mesh", "web-aliased"):
        assert run(lameduck, step(f'consul = {{ service = "{name}" }}'), env=env)[0] == "done"
    assert consul.api("GET", "/v1/health/connect/web-mesh?passing") == []
    assert set(flags(consul, node)) == {"web-mesh", "web-mesh-sidecar-proxy", "web-aliased"}


@pytest.mark.parametrize("action", ["maintenance", "deregister"])
def test_a_proxy_that_is_registered_apart_goes_with_its_own_instance(start_agent, consul, node, env, action):
    def register(**service):
        checks = [{"Name": "up", "TTL": "10m", "Status": "passing"}, *service.pop("Checks", [])]
        node.api("PUT", "/v1/agent/service/register", service | {"Checks": checks})

    def register_proxy(name, number, **more):
        proxy = {"DestinationServiceName": service, "LocalServiceAddress": f"127.0.1.{number}", "LocalServicePort": 80}
        register(Kind="connect-proxy", Name=f"{service}-{name}", Port=9, Proxy=proxy, **more)

    def mesh():
        return {it["Service"]["ID"] for it in consul.api("GET", f"/v1/health/connect/{service}?passing")}

    service = f"web-{action}"
    for number in (1, 2):
        register(Name=service, ID=f"{service}-{number}", Address=f"127.0.1.{number}", Port=80)
    register_proxy("unclear", 3)
    register(Kind="mesh-gateway", Name="web-gateway", Port=8443)
    register_proxy("by-name", 1)
    register_proxy("aliased", 1, Checks=[{"Name": "alias", "AliasService": f"{service}-2"}])
    register_proxy("sibling", 2)
    until(lambda: len(mesh()) == 4)
    agent = start_agent(step(f'consul = {{ action = "{action}", service = "{service}-1" }}'), env)
    for _ in range(2):
        assert "destination_service_id" in agent.cli("drain", "--kind", "terminate").stdout
    assert len(mesh()) == (2 if action == "maintenance" else 4)
    node.api("PUT", f"/v1/agent/service/deregister/{service}-unclear")
    agent.cli("drain", "--kind", "terminate", check=True)
    assert mesh() == {f"{service}-sibling"}


def telling_of_hidden_results(node, env, cleanup):
    """A front that adds the header by which Consul, since 1.11, says that the token's rights have shortened a list."""

    def answer(request):
        reply = forward(node.url, request, {"X-Consul-Token": env["CONSUL_HTTP_TOKEN"]})
        is_list = request.path == "/v1/agent/services" or "/health/connect/" in request.path
        if is_list and len(json.loads(reply.body)) < len(node.api("GET", request.target)):
            return Reply(200, reply.body, {"X-Consul-Results-Filtered-By-ACLs": "true"})
        return reply

    return cleanup.enter_context(Server(answer))


def test_a_proxy_that_names_its_instance_goes_with_it_under_any_name(lameduck, consul, node, env):
    proxy = {"DestinationServiceName": "web-front", "DestinationServiceID": "web-a", "LocalServicePort": 80}
    node.api("PUT", "/v1/agent/service/register", {"Kind": "connect-proxy", "Name": "web-p", "Port": 9, "Proxy": proxy})
    assert run(lameduck, step('consul = { service = "web" }'), env=env)[0] == "done"
    assert set(flags(consul, node)) == {"web-a", "web-b", "web-p"}


def test_a_proxy_that_the_token_cannot_see_fails_the_step(lameduck, consul, node, env, cleanup):
    env["CONSUL_HTTP_ADDR"] = telling_of_hidden_results(node, env, cleanup).url
    proxy = {"DestinationServiceName": "web-shop", "LocalServicePort": 80}
    node.api("PUT", "/v1/agent/service/register", {"Name": "web-shop", "Port": 80})
    node.api("PUT", "/v1/agent/service/register", {"Kind": "connect-proxy", "Name": "envoy", "Port": 9, "Proxy": proxy})
    sidecar = {"Name": "web-cart", "Port": 81, "Connect": {"SidecarService": {"Name": "cart-proxy"}}}
    node.api("PUT", "/v1/agent/service/register", sidecar)
    until(lambda: all(consul.api("GET", f"/v1/health/connect/{name}") for name in ("web-shop", "web-cart")))
    state, detail = run(lameduck, step('consul = { service = "web-shop" }'), env=env)
    assert state == "failed" and "cannot see" in detail
    assert run(lameduck, step('consul = { service = "web-cart" }'), env=env)[0] == "done"

    policy = POLICY.format(node=node.name) + 'service_prefix "" { policy = "write" }'
    env["CONSUL_HTTP_TOKEN"] = consul.create_token(policy)
    assert run(lameduck, step('consul = { service = "web-shop" }'), env=env)[0] == "done"
    assert consul.api("GET", "/v1/health/connect/web-shop?passing") == []


@pytest.mark.parametrize("action", ["maintenance", "deregister"])
def test_a_doubt_about_a_proxy_outlasts_its_service(start_agent, node, env, action):
    proxy = {"DestinationServiceName": "web-x", "LocalServicePort": 81}
    node.api("PUT", "/v1/agent/service/register", {"Name": "web-x", "ID": "web-first", "Port": 80})
    node.api("PUT", "/v1/agent/service/register", {"Kind": "connect-proxy", "Name": "web-p", "Port": 9, "Proxy": proxy})
    agent = start_agent(step(f'consul = {{ action = "{action}", service = "web-first" }}'), env)
    assert "destination_service_id" in agent.cli("drain", "--kind", "terminate").stdout
    node.api("PUT", "/v1/agent/service/deregister/web-first")
    assert agent.cli("drain", "--kind", "terminate").returncode == 1

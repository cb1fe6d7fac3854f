"""`chef`, against goiardi with authentication on. Every test names its own files, never the host's."""

import socket
import urllib.error
import uuid

import pytest

from rig.certs import Authority
from rig.http import DROP, HANG, Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, waits_with
from rig.process import free_port
from rig.servers import call
from rig.servers.goiardi import Goiardi
from rig.wait import until

TERMINATE = ("--kind", "terminate")
OWN = step('chef = { config_file = "chef/client.rb" }')


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certs"))


@pytest.fixture(scope="module")
def chef(tmp_path_factory, authority):
    with Goiardi(tmp_path_factory.mktemp("goiardi"), authority) as server:
        yield server


@pytest.fixture
def node(lameduck, chef, authority):
    """A bootstrapped node, whose /etc/chef is the test's chef/."""
    name = f"web-{uuid.uuid4().hex[:6]}.example.com"
    lameduck.write("chef/client.pem", chef.register(name), 0o600)
    lameduck.write("chef/trusted_certs/chef.crt", authority.cert.read_text())
    lameduck.write(
        "chef/client.rb", f"log_location STDOUT\r\nchef_server_url  \"{chef.url}/\"\r\nnode_name '{name}'\r\n"
    )
    return name


@pytest.fixture
def workstation(lameduck, chef, authority):
    """Makes the config of an admin who has a `credentials` file."""
    profile = f'client_name = "admin"\nclient_key = "{chef.admin_key}"\nchef_server_url = "{chef.url}"'
    lameduck.write("home/.chef/credentials", f"[default]\n{profile}\n")
    keys = f'config_file = "home/.chef/credentials", tls.ca_file = "{authority.cert}"'
    return lambda *more: step(f"chef = {{ {', '.join([keys, *more])} }}")


class Relay(Server):
    """Passes requests to the Chef server. `instead` replaces its answer to the deletion of a client, once."""

    def __init__(self, url, tls, instead):
        self._url, self._tls, self._instead = url, tls, [instead]
        super().__init__()

    def handle(self, request):
        try:
            reply = Reply.json(call(request.method, self._url + request.path, None, dict(request.headers), self._tls))
        except urllib.error.HTTPError as error:
            return Reply(error.code, error.read())
        deletes_client = request.method == "DELETE" and "/clients/" in request.path
        return self._instead.pop() if deletes_client and self._instead else reply


def test_the_example_deletes_this_node_only_on_terminate(lameduck, chef, node):
    config = example("chef.toml", {"/etc/chef": lameduck.directory / "chef"})
    assert run(lameduck, config, "--kind", "stop")[0] == "skipped"
    lameduck.run("run", "--dry-run", *TERMINATE, "-c", lameduck.config(config), check=True)
    assert chef.holds(node) == ["nodes", "clients"]
    assert run(lameduck, config, *TERMINATE) == ("done", f"deleted the node and client {node}")
    assert chef.holds(node) == []


def test_an_operator_deletes_another_node_and_can_repeat(lameduck, chef, node, workstation):
    config = workstation(f'node = "{node}"', "missing_ok = true")
    assert [run(lameduck, config, *TERMINATE)[0] for _ in range(2)] == ["done", "done"]
    assert chef.holds(node) == []


def test_an_operators_own_name_is_never_the_default(lameduck, workstation):
    state, detail = run(lameduck, workstation(), *TERMINATE)
    assert state == "failed"
    assert "set `node`" in detail


def test_a_wrong_name_fails(lameduck, chef, workstation):
    state, detail = run(lameduck, workstation('node = "nobody"'), *TERMINATE)
    assert state == "failed"
    assert f'{chef.url} has no node or client "nobody"; correct `node`' in detail


def test_a_client_whose_node_is_gone_is_still_deleted(lameduck, chef, node):
    chef.call("DELETE", f"/nodes/{node}")
    assert run(lameduck, OWN, *TERMINATE)[0] == "done"
    assert chef.holds(node) == []


def test_a_refused_key_fails_at_once(lameduck, chef, node):
    lameduck.write("chef/client.pem", chef.admin_key.read_text())
    state, detail = run(lameduck, OWN, *TERMINATE)
    assert state == "failed"
    assert f"{chef.url} refused the credentials" in detail and "`key_file`" in detail
    assert chef.holds(node) == ["nodes", "clients"]


def test_one_node_may_not_delete_another(lameduck, chef, node):
    chef.register("neighbour")
    state, detail = run(lameduck, step('chef = { config_file = "chef/client.rb", node = "neighbour" }'), *TERMINATE)
    assert state == "failed"
    assert f"{chef.url} forbids {node} access to nodes/neighbour" in detail
    assert chef.holds("neighbour") == ["nodes", "clients"]


def test_an_unknown_certificate_is_refused(lameduck, chef, node):
    (lameduck.directory / "chef/trusted_certs/chef.crt").unlink()
    state, detail = run(lameduck, OWN, *TERMINATE)
    assert state == "failed"
    assert f"TLS with {chef.url} failed" in detail


def test_a_name_that_needs_ruby_is_not_guessed(lameduck, chef, node):
    lameduck.write("chef/client.rb", f'chef_server_url "{chef.url}"\nnode_name "web-#{{id}}"\n')
    assert "client.rb:2: only Ruby could work out `node_name`; set `node`" in run(lameduck, OWN, *TERMINATE)[1]
    assert run(lameduck, OWN.replace(" }", f', node = "{node}" }}'), *TERMINATE)[0] == "done"


@pytest.mark.parametrize(("file", "folder"), [("client.rb", "client.d"), ("config.rb", "config.d")])
def test_a_drop_in_overrides_an_old_name(lameduck, chef, node, file, folder):
    lameduck.write(f"chef/{file}", f'chef_server_url "{chef.url}"\nnode_name "old"\n')
    lameduck.write(f"chef/{folder}/name.rb", f'node_name "{node}"\n=begin\nnode_name "old"\n=end\n')
    config = OWN if file == "client.rb" else step(f'chef = {{ config_file = "chef/{file}", node = "{node}" }}')
    assert run(lameduck, config, *TERMINATE) == ("done", f"deleted the node and client {node}")


def test_an_unreachable_server_is_named(lameduck, node):
    url = f"http://127.0.0.1:{free_port()}"
    config = OWN.replace(" }", f', server_url = "{url}" }}')
    assert "check `server_url`" in waits_with(lameduck, config, f"cannot reach {url}", *TERMINATE)


@pytest.mark.parametrize(
    "reply",
    [Reply(200, "<html>"), Reply(404, "<html>"), Reply.json({"error": ["organization 'typo' does not exist."]}, 404)],
)
def test_another_web_server_or_organization_is_not_an_empty_chef(lameduck, node, cleanup, reply):
    other = cleanup.enter_context(Server(lambda _: reply))
    config = OWN.replace(" }", f', server_url = "{other.url}", missing_ok = true }}')
    assert run(lameduck, config, *TERMINATE)[0] == "failed"


def test_outages_and_a_lost_answer_are_retried(lameduck, chef, node, authority, cleanup):
    relay = cleanup.enter_context(Relay(chef.url, authority.client_context(), DROP))
    relay.inject(Reply(503), times=2)
    assert run(lameduck, OWN.replace(" }", f', server_url = "{relay.url}" }}'), *TERMINATE)[0] == "done"
    assert chef.holds(node) == []


def test_a_crash_after_the_key_is_deleted_still_ends_drained(start_agent, lameduck, chef, node, authority, cleanup):
    relay = cleanup.enter_context(Relay(chef.url, authority.client_context(), HANG))
    client_rb = lameduck.directory / "chef/client.rb"
    agent = start_agent(step(f'chef = {{ config_file = "{client_rb}", server_url = "{relay.url}" }}'))
    agent.cli("drain", *TERMINATE, "--no-wait", check=True)
    until(lambda: chef.holds(node) == [])
    agent.kill9()
    agent.start()
    agent.wait_for_state("drained")


def test_a_wrong_clock_is_not_a_deleted_client(lameduck, chef, node, authority, cleanup):
    relay = cleanup.enter_context(Relay(chef.url, authority.client_context(), DROP))
    skew = Reply.json({"error": [f"Failed to authenticate as {node}. Synchronize the clock on your host."]}, 401)
    relay.inject(skew, when=lambda request: "/clients/" in request.path)
    state, detail = run(lameduck, OWN.replace(" }", f', server_url = "{relay.url}" }}'), *TERMINATE)
    assert (state, chef.holds(node)) == ("failed", ["clients"]) and "Synchronize the clock" in detail


def test_a_node_that_came_back_and_registered_again_is_deleted_again(start_agent, lameduck, chef, node):
    agent = start_agent(step(f'chef.config_file = "{lameduck.directory}/chef/client.rb"'))
    agent.cli("drain", *TERMINATE, check=True)
    agent.stop()
    agent.start_after_boot()
    lameduck.write("chef/client.pem", chef.register(node), 0o600)
    agent.cli("drain", *TERMINATE, check=True)
    assert chef.holds(node) == []


def test_a_node_that_was_bootstrapped_anew_is_deleted_again(start_agent, lameduck, chef, node):
    agent = start_agent(step(f'chef = {{ config_file = "{lameduck.directory}/chef/client.rb" }}') + WITNESS)
    assert [drain_and_count(agent, *TERMINATE) for _ in range(2)] == [1, 1]
    lameduck.write("chef/client.pem", chef.register(node), 0o600)
    assert (drain_and_count(agent, *TERMINATE), chef.holds(node)) == (2, [])


def test_a_node_that_chef_last_ran_for_on_another_host_stays(lameduck, chef, node):
    """As when an image has brought client.rb and its key from the machine that it was taken from."""

    def record_run_on(host):
        chef.call("PUT", f"/nodes/{node}", chef.call("GET", f"/nodes/{node}") | {"automatic": {"hostname": host}})

    record_run_on("the-original")
    state, detail = run(lameduck, OWN, *TERMINATE)
    assert (state, chef.holds(node)) == ("failed", ["nodes", "clients"]) and "on the-original" in detail
    record_run_on(socket.gethostname().split(".")[0])
    assert (run(lameduck, OWN, *TERMINATE)[0], chef.holds(node)) == ("done", [])


def test_a_node_that_an_earlier_attempt_found_does_not_vouch_for_another_name(start_agent, tmp_path, chef, authority):
    def config(name, user, key):
        keys = f'server_url = "{chef.url}", node = "{name}", user = "{user}", key_file = "{key}"'
        return step(f'chef = {{ config_file = "{tmp_path}/client.rb", {keys}, tls.ca_file = "{authority.cert}" }}')

    (tmp_path / "client.rb").touch()
    chef.register("db-1")
    key = tmp_path / "stranger.pem"
    key.touch(0o600)
    key.write_text(chef.register("stranger"))
    agent = start_agent(config("db-1", "stranger", key))
    assert "forbids stranger" in agent.cli("drain", *TERMINATE).stdout
    agent.reconfigure(config("db-l", "admin", chef.admin_key))
    assert agent.cli("drain", *TERMINATE).returncode == 1


def relayed_node(lameduck, cleanup, host):
    """A node whose last run was on `host`. Returns its name, its server, and the relay that its config names."""
    chef, name = cleanup.enter_context(Goiardi(lameduck.directory / "plain")), "original.example.com"
    lameduck.write("chef/client.pem", chef.register(name), 0o600)
    chef.call("PUT", f"/nodes/{name}", chef.call("GET", f"/nodes/{name}") | {"automatic": {"hostname": host}})
    front = cleanup.enter_context(
        Server(lambda it: Reply.json(call(it.method, chef.url + it.path, None, dict(it.headers))))
    )
    lameduck.write("chef/client.rb", f'chef_server_url "{front.url}"\nnode_name "{name}"\n')
    return name, chef, front


@pytest.mark.parametrize("body", ["<html>", '{"error": "Unauthorized"}'])
def test_a_proxys_401_is_not_taken_for_a_deleted_client(lameduck, cleanup, body):
    name, chef, front = relayed_node(lameduck, cleanup, socket.gethostname())
    front.inject(Reply(401, body), when=lambda it: it.method == "DELETE" and "/clients/" in it.path)
    assert (run(lameduck, OWN, *TERMINATE)[0], chef.holds(name)) == ("failed", ["clients"])


def test_a_failed_read_does_not_make_another_machines_node_this_ones(lameduck, cleanup):
    name, chef, front = relayed_node(lameduck, cleanup, "original")
    front.inject(Reply(503), when=lambda _: len(front.requests) == 2)
    assert "not this machine" in run(lameduck, OWN, *TERMINATE)[1]
    assert len(front.requests) > 2 and chef.holds(name) == ["nodes", "clients"]

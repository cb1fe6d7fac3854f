"""Stores that are down, locked or wrongly named."""

import json
import signal
from base64 import b64decode

import pytest

from rig.http import HANG, Reply, Server
from rig.process import free_port
from rig.relay import Relay
from rig.servers import call
from rig.servers.consul import Consul
from rig.servers.etcd import Etcd
from rig.wait import until

PASSWORD = "correct horse"


def test_with_the_store_down_a_drain_that_can_wait_waits(own_store, fleet_on):
    store, server = own_store
    fleet = fleet_on(store)
    leaving = fleet.holder("leaving", "--kind", "terminate")
    server.kill()
    fleet.let_finish()

    assert fleet.wait_for_detail(leaving, f"cannot reach {store.url}")["state"] == "draining"
    patient = fleet.agent("patient")
    patient.cli("drain", "--no-wait", check=True)
    assert fleet.wait_for_detail(patient, f"cannot reach {store.url}")["state"] == "waiting"
    assert fleet.cli("status").returncode == 3
    assert fleet.started() == ["leaving"]

    server.start()
    leaving.wait_for_state("drained")
    patient.wait_for_state("drained")
    assert fleet.holders() == ["patient"]


def test_with_the_store_down_a_machine_that_goes_regardless_still_drains(etcd, fleet_on):
    fleet = fleet_on(etcd)
    fleet.let_finish()
    spot = fleet.run("spot", "--deadline", "15s", urls=[f"127.0.0.1:{free_port()}"])
    assert spot.wait() == 0
    report = json.loads(spot.stdout())
    assert report["state"] == "drained" and "the fleet slot is still held" in report["detail"]


def test_waiters_outlast_a_store_that_hangs(own_store, fleet_on):
    store, server = own_store
    fleet = fleet_on(store)
    fleet.holder("holder", "--kind", "terminate")
    first, second = fleet.waiter("first"), fleet.waiter("second")
    fleet.wait_for_detail(first, "slot held by holder")
    server.process.signal(signal.SIGSTOP)
    fleet.wait_for_detail(first, "did not answer in time")
    server.process.signal(signal.SIGCONT)
    fleet.wait_for_detail(first, "slot held by holder")
    fleet.let_finish()
    first.wait_for_state("drained")
    second.wait_for_state("drained")
    assert [event for event, _ in fleet.marks()] == ["start", "end"] * 3


def test_a_forced_write_that_arrives_after_the_release_holds_no_slot(etcd, fleet_on, cleanup):
    fleet, delayed = fleet_on(etcd), []

    def relay(request):
        puts = [change["request_put"] for change in request.json().get("success", []) if "request_put" in change]
        if any(b"/slots/" in b64decode(put["key"]) for put in puts):
            delayed.append(request)
            return HANG
        return Reply.json(call("POST", etcd.url + request.path, request.body))

    run = fleet.run("a", "--teardown", urls=[cleanup.enter_context(Server(relay)).url])
    until(lambda: delayed, what="the write of the slot")
    fleet.let_finish()
    assert run.wait() == 0
    etcd.api(delayed[0].path, delayed[0].json())
    assert fleet.holders() == []


def test_etcd_without_authentication_takes_a_member_that_has_a_password(etcd, fleet_on):
    fleet = fleet_on(etcd)
    fleet.env = {"ETCDCTL_USER": f"drains:{PASSWORD}"}
    fleet.holder("a")
    assert fleet.holders() == ["a"]


def test_slots_that_consul_hides_from_the_token_are_not_free(lameduck, cleanup):
    """A stand-in, since the header is newer than the tests' Consul."""

    def hiding(request):
        if "/swept" in request.path:
            swept = {"Key": "lameduck/g/swept", "Value": None, "ModifyIndex": 7, "CreateIndex": 7}
            return Reply.json([swept], headers={"X-Consul-Index": "7"})
        hidden = {"X-Consul-Results-Filtered-By-ACLs": "true"} if "/slots/" in request.path else {}
        return Reply(404, headers={"X-Consul-Index": "7", **hidden})

    done = lameduck.run("fleet", "status", "--consul", cleanup.enter_context(Server(hiding)).url, "--group", "g")
    assert done.returncode == 3 and "hides part of lameduck/g/slots/" in done.stderr


@pytest.mark.parametrize("tokens", ["simple", "jwt,sign-method=HS256,priv-key={secret}"])
def test_etcd_with_tls_and_a_password(tmp_path, cleanup, authority, lameduck, fleet_on, tokens):
    flags = ("--bcrypt-cost", "4", "--auth-token", tokens.format(secret=lameduck.write("secret", "s" * 32)))
    store = cleanup.enter_context(Etcd(tmp_path / "store", authority=authority, flags=flags))
    store.enable_auth("drains", PASSWORD, "lameduck/")
    fleet, identity = fleet_on(store), authority.issue()
    assert "TLS with" in fleet.cli("status").stderr
    fleet.env = {"ETCDCTL_CACERT": str(authority.cert), "ETCDCTL_CERT": str(identity.cert)}
    fleet.env["ETCDCTL_KEY"] = str(identity.key)
    assert "refused the credentials" in fleet.cli("status").stderr
    fleet.env["ETCDCTL_USER"] = f"drains:{PASSWORD}"

    password = fleet.lameduck.write("password", "wrong pony\n", 0o600)
    tls = f"{{ ca_file = '{authority.cert}', cert_file = '{identity.cert}', key_file = '{identity.key}' }}"
    keys = f"user = 'drains'\npassword_file = '{password}'\ntls = {tls}"
    first = fleet.agent("first", keys=keys)
    first.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    assert fleet.wait_for_detail(first, "refused the credentials")["state"] == "waiting"
    password.write_text(f"{PASSWORD}\r\n")
    first.wait_for_state("draining")

    second = fleet.waiter("second", keys=keys)
    # A new password voids every token of that user.
    store.api("/v3/auth/user/changepw", {"name": "drains", "password": PASSWORD})
    fleet.let_finish()
    second.wait_for_state("drained")
    assert PASSWORD not in first.log() and "pony" not in first.log()


def test_consul_with_tls_and_the_documented_policy(tmp_path, cleanup, authority, fleet_on):
    store = cleanup.enter_context(Consul(tmp_path / "store", acl=True, authority=authority))
    fleet, identity = fleet_on(store), authority.issue()
    fleet.urls = [store.servers[0].https_url]
    fleet.env = {"CONSUL_CACERT": str(authority.cert), "CONSUL_CLIENT_CERT": str(identity.cert)}
    fleet.env["CONSUL_CLIENT_KEY"] = str(identity.key)
    refused = fleet.cli("status")
    assert refused.returncode == 3 and "refused the credentials" in refused.stderr

    def policy(keys):
        rules = (
            f'key_prefix "lameduck/{fleet.group}/" {{ policy = "{keys}" }}\nsession_prefix "" {{ policy = "write" }}'
        )
        return store.create_token(rules)

    reader, writer = policy("read"), policy("write")
    token = fleet.lameduck.write("token", reader, 0o600)
    options = {"keys": f"token_file = '{token}'", "env": dict(fleet.env)}
    fleet.env["CONSUL_HTTP_TOKEN"] = reader
    first = fleet.agent("first", **options)
    first.cli("drain", "--no-wait", "--kind", "terminate", check=True)
    assert fleet.wait_for_detail(first, "refused the credentials")["state"] == "waiting"
    token.write_text(writer)
    first.wait_for_state("draining")

    second = fleet.waiter("second", **options)
    assert fleet.cli("release", "first").returncode == 3
    fleet.let_finish()
    second.wait_for_state("drained")
    assert reader not in first.log() and writer not in first.log()


def test_a_new_token_is_read_though_one_address_is_down(tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Consul(tmp_path / "store", acl=True))
    fleet = fleet_on(store)
    token = fleet.lameduck.write("token", store.create_token('key_prefix "other/" { policy = "read" }'), 0o600)
    agent = fleet.agent("a", urls=[store.url, f"http://127.0.0.1:{free_port()}"], keys=f"token_file = '{token}'")
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: "and at another address" in agent.status()["run"]["detail"])
    token.write_text(store.create_token('key_prefix "" { policy = "write" }\nsession_prefix "" { policy = "write" }'))
    until(lambda: fleet.slots() == ["a"])


def test_a_member_behind_frozen_consul_addresses_waits_long_only_on_the_first(tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Consul(tmp_path / "store"))
    fleet, first = fleet_on(store), cleanup.enter_context(Relay(store.port))
    frozen = cleanup.enter_context(Server(lambda _: HANG))
    agent = fleet.agent("a", urls=[first.url, frozen.url, store.url])
    place = ["--address", store.url, "--group", fleet.group, "--name", "a"]
    assert fleet.lameduck.run("gate", "consul", *place, "--probe").returncode == 0
    first.cut()
    assert fleet.lameduck.run("gate", "consul", *place, "--probe").returncode == 0, agent.log()
    assert frozen.requests and not [request for request in frozen.requests if "index" in request.query]


def test_a_probe_finds_a_consul_token_that_could_not_wait_for_a_slot(tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Consul(tmp_path / "store", acl=True))
    fleet = fleet_on(store)
    keys, sessions = (
        f'key_prefix "lameduck/{fleet.group}/" {{ policy = "write" }}\n',
        'session_prefix "" { policy = "write" }',
    )
    token = fleet.lameduck.write("token", store.create_token(keys), 0o600)
    agent = fleet.agent("a", keys=f"token_file = '{token}'")
    fleet.agent("b", urls=[store.url, f"http://127.0.0.1:{free_port()}"], keys=f"token_file = '{token}'")

    def doctor():
        return next(it for it in json.loads(agent.cli("doctor", "--json").stdout)["checks"] if it["name"] == "fleet")

    def probe(name="a"):
        place = ["--address", store.url, "--group", fleet.group, "--name", name, "--token-file", token]
        return fleet.lameduck.run("gate", "consul", *place, "--probe")

    assert "cannot create a session" in doctor()["detail"]
    for refused in map(probe, "ab"):
        assert refused.returncode == 1 and "cannot create a session" in refused.stderr
    token.write_text(store.create_token(keys.replace("write", "read") + sessions))
    assert "refused the credentials" in doctor()["detail"]
    token.write_text(store.create_token(keys + sessions))
    assert (doctor()["level"], probe().returncode) == ("ok", 0)
    assert store.api("GET", "/v1/session/list") == []


def test_a_step_that_leaves_consul_cuts_off_neither_the_report_nor_the_release(consul, fleet_on):
    fleet, client = fleet_on(consul), consul.add_client()
    leave = f"[[step]]\nname = 'leave'\nconsul = {{ action = 'leave', address = '{client.url}' }}"
    config = fleet.lameduck.config(fleet.config("a", steps=leave, urls=[client.url]))
    refused = fleet.lameduck.run("check", "-c", config)
    assert refused.returncode == 2 and "add a server to `consul`" in refused.stderr

    agent = fleet.holder("a", "--kind", "terminate", steps=leave, urls=[client.url, consul.url])
    fleet.let_finish()
    assert agent.wait_for_state("drained")["detail"] == ""
    assert client.process.wait() == 0
    fleet.wait_for_member("a", "drained")
    assert fleet.holders() == []


@pytest.mark.parametrize("product", ["etcd", "consul"])
@pytest.mark.parametrize("reply", [Reply(404, b"no such page"), Reply(200, b"[]")], ids=["404", "200"])
def test_another_kind_of_server_is_not_taken_for_an_empty_group(lameduck, cleanup, product, reply):
    server = cleanup.enter_context(Server(lambda _: reply))
    done = lameduck.run("fleet", "status", f"--{product}", server.url, "--group", "g")
    assert done.returncode == 3 and "check the address" in done.stderr


def test_the_commands_take_the_store_from_the_config(fleet):
    dead = f"127.0.0.1:{free_port()}"
    agent = fleet.holder("a", urls=[dead, fleet.urls[0].removeprefix("http://")])
    assert "1 of 1 slots held" in agent.cli("fleet", "status", check=True).stdout
    assert "released the slot of a" in agent.cli("fleet", "release", "a", check=True).stdout


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("group = 'g'", "name a store"),
        ("group = 'g'\netcd = 'a:1'\nconsul = 'b:1'", "not both"),
        ("group = 'g'\netcd = []", "is empty"),
        ("group = 'a/b'\netcd = 'a:1'", "not a valid group"),
        ("group = 'g'\netcd = 'a:1'\nname = ''", "not a valid name"),
        ("group = 'g'\netcd = 'a:1'\nslots = 0", "at least 1"),
        ("group = 'g'\netcd = 'a:1'\ntoken_file = 't'", "not a token"),
        ("group = 'g'\netcd = 'a:1'\nuser = 'u'", "has no password"),
        ("group = 'g'\netcd = 'http://u:secret@a:1'", "holds a password"),
        ("group = 'g'\nconsul = 'a:1'\ntoken_file = 'missing'", "cannot read"),
    ],
)
def test_a_table_that_cannot_work_is_refused(lameduck, table, complaint):
    done = lameduck.run("check", "-c", lameduck.config(f"[fleet]\n{table}"))
    assert done.returncode == 2 and complaint in done.stderr and "secret" not in done.stderr


def test_a_gate_that_loses_its_right_to_read_does_not_call_the_agent_silent(tmp_path, cleanup, fleet_on):
    store = cleanup.enter_context(Consul(tmp_path / "store", acl=True))
    fleet = fleet_on(store)
    token = store.create_token(f'key_prefix "lameduck/{fleet.group}/" {{ policy = "write" }}')
    place = ["--address", store.url, "--group", fleet.group, "--name", "a"]
    waiver = ["--ack-timeout", "4s", "--if-silent", "proceed"]
    gate = fleet.lameduck.spawn("gate", "consul", *place, *waiver, env={"CONSUL_HTTP_TOKEN": token})
    until(lambda: "mail/a/request" in fleet.stored())
    policy = max(store.api("GET", "/v1/acl/policies"), key=lambda it: it["CreateIndex"])
    store.api("PUT", f"/v1/acl/policy/{policy['ID']}", {"Name": policy["Name"], "Rules": ""})
    assert gate.wait() == 3

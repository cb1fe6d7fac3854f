"""`etcd`, against real clusters with a client that writes."""

import signal
import time
from base64 import b64encode

import pytest

from rig.http import Reply, Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.servers import call, forward
from rig.servers.etcd import Etcd
from rig.wait import until
from rig.writer import Writer

TERMINATE = ("--kind", "terminate")


@pytest.fixture
def cluster(tmp_path):
    with Etcd(tmp_path / "etcd", members=3) as cluster:
        yield cluster


def config(member, more=""):
    return step(f'etcd = {{ address = "{member.url}"{more} }}')


def test_a_stop_hands_over_the_lead_and_keeps_the_member(start_agent, cluster):
    leader = cluster.leader()
    agent = start_agent(example("etcd.toml", {"http://127.0.0.1:2379": leader.url}) + WITNESS)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    assert cluster.leader() is not leader and len(cluster.listed()) == 3

    status = cluster.api("/v3/maintenance/status", member=leader)
    cluster.api("/v3/maintenance/transfer-leadership", {"targetID": status["header"]["member_id"]}, cluster.leader())
    assert drain_and_count(agent) == 2 and cluster.leader() is not leader


def test_a_member_that_is_down_holds_the_drain_until_it_is_back(start_agent, lameduck, cluster):
    leader = cluster.leader()
    down, last = (member for member in cluster.members if member is not leader)
    down.kill()
    assert run(lameduck, config(leader), "--teardown", *TERMINATE)[0] == "done"
    agent = start_agent(config(leader, ", leave = false"))
    agent.cli("drain", "--no-wait", *TERMINATE, check=True)
    wait_for_detail(agent, "the quorum needs 2 members and would have 1")
    assert cluster.leader() is leader

    # A machine that goes regardless still hands over the lead.
    assert run(lameduck, config(leader, ", leave = false"), "--deadline", "8s")[0] == "timed_out"
    assert cluster.leader() is last
    down.start()
    agent.wait_for_state("drained")
    assert len(cluster.listed()) == 3


def test_of_members_that_drain_at_once_only_one_may_stop(start_agent, cluster):
    agents = [start_agent(config(member)) for member in cluster.members]
    for agent in agents:
        agent.cli("drain", "--no-wait", check=True)
    while agents:
        first = until(lambda: next((it for it in agents if it.status()["run"]["state"] == "drained"), None))
        agents.remove(first)
        for agent in agents:
            until(lambda agent=agent: "is draining" in agent.status()["run"]["steps"][0]["detail"])
        first.cli("undrain", check=True)
    assert cluster.get("/lameduck/") == {}


def test_replacing_every_member_loses_no_write(start_agent, cluster):
    with Writer(cluster.write) as writer:
        for old in list(cluster.members):
            cluster.add_member()
            agent = start_agent(config(old) + WITNESS)
            assert drain_and_count(agent, *TERMINATE) == 1
            # A removed member exits by itself, but a check that meets it on its way out proves nothing.
            old.process.stop(grace=0)
            assert drain_and_count(agent, *TERMINATE) == 1
            assert old.url not in cluster.listed()
            writer.wait_for_more()
    assert len(cluster.listed()) == 3 and writer.acknowledged <= cluster.written()


def test_a_terminate_after_a_stop_leaves_though_the_only_if_no_longer_holds(start_agent, cluster):
    agent = start_agent(config(cluster.members[0]) + '\nonly_if = "test ! -e stopped"\n')
    agent.cli("drain", check=True)
    (agent.directory / "stopped").touch()
    agent.cli("drain", *TERMINATE, check=True)
    cluster.members[0].kill()
    assert len(cluster.listed()) == 2


def test_the_only_member_stays(lameduck, tmp_path):
    with Etcd(tmp_path / "etcd") as alone:
        state, detail = run(lameduck, config(alone) + 'when = ["terminate"]', *TERMINATE)
    assert state == "failed" and "the only member" in detail


def test_it_takes_certificates_and_a_password(lameduck, tmp_path, authority):
    identity = authority.issue()
    tls = f', tls = {{ ca_file = "{authority.cert}", cert_file = "{identity.cert}", key_file = "{identity.key}" }}'
    with Etcd(tmp_path / "tls", members=3, authority=authority) as cluster:
        leader = cluster.leader()
        lameduck.run("run", "-c", lameduck.config(config(leader, tls)), check=True)
        assert cluster.leader() is not leader
    with Etcd(tmp_path / "auth", members=3) as cluster:
        cluster.enable_auth("app", "app-password", "/app/")
        leader = cluster.leader()
        assert lameduck.run("run", "-c", lameduck.config(config(leader))).returncode == 1
        lameduck.write("password", "root-password\n", 0o600)
        assert run(lameduck, config(leader, ', user = "root", password_file = "password"'), *TERMINATE)[0] == "done"
        leader.process.stop(grace=0)
        assert leader.url not in cluster.listed()


def test_a_member_that_is_asked_again_counts_those_that_have_drained_since(start_agent, tmp_path):
    with Etcd(tmp_path / "five", members=5) as cluster:
        first, second = (start_agent(config(member)) for member in cluster.members[:2])
        first.cli("drain", check=True)
        second.cli("drain", check=True)
        cluster.members[2].kill()
        first.cli("drain", "--no-wait", check=True)
        until(lambda: "would have 2" in (it := first.status()["run"]["steps"][0])["detail"] and it["attempts"] == 2)
        assert first.status()["run"]["state"] == "draining"


def test_a_member_that_goes_regardless_holds_the_others_back(start_agent, lameduck, cluster):
    going, first, second = cluster.members
    agent = start_agent(config(first))
    agent.cli("drain", check=True)
    assert lameduck.run("run", "--deadline", "5s", "-c", lameduck.config(config(going))).returncode == 1
    agent.cli("undrain", check=True)
    assert start_agent(config(second) + '\ntimeout = "4s"').cli("drain").returncode == 1


def test_the_lead_is_passed_on_from_a_member_that_marks_itself_as_it_gets_it(lameduck, cluster):
    leader, marked = cluster.leader(), []

    def relay(request):
        if request.path.endswith("/transfer-leadership"):
            marked.append(request.json()["targetID"])
            key = b64encode(f"/lameduck/leaving-members/{marked[0]}".encode()).decode()
            cluster.api("/v3/kv/put", {"key": key})
        return Reply.json(call("POST", leader.url + request.path, request.body))

    with Server(relay) as server:
        assert run(lameduck, config(server, ", leave = false"))[0] == "done"
    status = cluster.api("/v3/maintenance/status", member=leader)
    assert len(marked) == 1 and status["leader"] not in (marked[0], status["header"]["member_id"])


def test_a_silent_peer_does_not_keep_the_lead_on_a_machine_that_goes(lameduck, cluster):
    leader = cluster.leader()
    frozen, last = (member for member in cluster.members if member is not leader)
    frozen.process.signal(signal.SIGSTOP)
    assert run(lameduck, config(leader, ", leave = false"), "--deadline", "9s")[0] == "timed_out"
    status = cluster.api("/v3/maintenance/status", member=last)
    frozen.process.signal(signal.SIGCONT)
    assert status["leader"] == status["header"]["member_id"]


def test_a_member_that_has_joined_again_leaves_again(start_agent, cluster):
    member = cluster.members[0]
    agent = start_agent(config(member))
    agent.cli("drain", *TERMINATE, check=True)
    until(lambda: not member.process.running)
    cluster.join_again(member)
    agent.cli("drain", *TERMINATE, check=True)
    assert member.url not in cluster.listed()


def test_a_reply_that_is_not_etcds_hides_no_mark(lameduck, cluster, cleanup):
    member, other, _ = cluster.members
    other_id = cluster.api("/v3/maintenance/status", {}, other)["header"]["member_id"]
    cluster.put(f"/lameduck/leaving-members/{other_id}", "")
    front = cleanup.enter_context(Server(lambda request: forward(member.url, request)))
    front.inject(Reply.json({}), times=2, when=lambda request: request.path.endswith("kv/range"))
    waits_with(lameduck, config(front), "is draining")


def test_a_learner_is_refused_at_once_with_advice(lameduck, cluster):
    cluster.add_member(is_learner=True)
    state, detail = run(lameduck, config(cluster.members[-1], ", leave = false"))
    assert state == "failed" and "is a learner" in detail


def test_a_member_that_has_been_let_go_keeps_its_mark_while_a_new_request_waits(start_agent, cluster):
    def mark(member):
        status = call("POST", f"{member.url}/v3/maintenance/status", {})
        return f"/lameduck/leaving-members/{status['header']['member_id']}"

    own, waiter, _ = cluster.members
    agent = start_agent(config(own))
    agent.cli("drain", check=True)
    cluster.put(mark(waiter), "")
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: "would have 1" in (it := agent.status()["run"]["steps"][0])["detail"] and it["attempts"] == 2)
    time.sleep(1)
    assert mark(own) in cluster.get("/lameduck/")
    agent.cli("undrain", check=True)
    assert mark(own) not in cluster.get("/lameduck/")

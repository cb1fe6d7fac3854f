"""`patroni`, against real Patroni and PostgreSQL with a client that writes."""

import os
import signal
from pathlib import Path

import pytest

from rig.http import Reply, Server
from rig.last_step import WITNESS, drain_and_count, run, step, wait_for_detail
from rig.servers.patroni import PASSWORD, Patroni
from rig.wait import until
from rig.writer import Writer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_leader_waits_for_a_replica_and_hands_over_without_losing_a_write(start_agent, lameduck, tmp_path):
    def config(member, password):
        file = lameduck.write(f"{password}.txt", password, 0o600)
        return step(f'patroni = {{ address = "{member.url}", user = "admin", password_file = "{file}" }}')

    with Patroni(tmp_path) as cluster, Writer(cluster.write) as writer:
        [first] = cluster.members
        agent = start_agent(config(first, PASSWORD))
        agent.cli("drain", "--no-wait", check=True)
        wait_for_detail(agent, "no replica that may be promoted")
        agent.cli("undrain", check=True)

        second = cluster.add_member()
        state, detail = run(lameduck, config(first, "wrong"))
        assert state == "failed" and "refused the credentials" in detail
        assert run(lameduck, config(second, PASSWORD)) == ("done", "db-0 has the lead")
        agent = start_agent(config(first, PASSWORD) + WITNESS)
        assert drain_and_count(agent) == 1 and second.leads() and not first.leads()
        assert drain_and_count(agent) == 1
        cluster.cut_power(first)
        writer.wait_for_more()
        writer.stop()
        assert writer.acknowledged <= cluster.written()


def test_a_replica_that_does_not_stream_gets_the_lead_only_once_it_does(start_agent, lameduck, tmp_path):
    with Patroni(tmp_path) as cluster:
        [first], second = cluster.members[:], cluster.add_member()
        [path] = cluster.sql("show hba_file")
        rules = Path(path).read_text()
        Path(path).write_text(f"host replication all all reject\n{rules}")
        cluster.sql("select pg_reload_conf(), pg_sleep(1); select pg_terminate_backend(pid) from pg_stat_replication")
        cluster.write(1)

        file = lameduck.write("password", PASSWORD, 0o600)
        agent = start_agent(step(f'patroni = {{ address = "{first.url}", user = "admin", password_file = "{file}" }}'))
        agent.cli("drain", "--no-wait", check=True)
        wait_for_detail(agent, "no replica that may be promoted")
        Path(path).write_text(rules)
        cluster.sql("select pg_reload_conf()")
        agent.wait_for_state("drained")
        assert second.leads() and cluster.written() == {1}


def test_the_lead_goes_to_no_replica_but_one_that_streams(lameduck, tmp_path):
    with Patroni(tmp_path) as cluster:
        first, stale, streaming = cluster.members[0], cluster.add_member(), cluster.add_member()
        senders = "select application_name from pg_stat_replication where state = 'streaming'"
        until(lambda: len(cluster.sql(senders)) == 2)
        [path] = cluster.sql("show hba_file")
        Path(path).write_text(f"host replication all all reject\n{Path(path).read_text()}")
        cluster.sql("select pg_reload_conf(), pg_sleep(1)")
        cluster.sql("select pg_terminate_backend(pid) from pg_stat_replication where application_name = 'db-1'")
        cluster.write(1)
        # Its PostgreSQL goes on streaming.
        os.kill(streaming.process.pid, signal.SIGKILL)

        file = lameduck.write("password", PASSWORD, 0o600)
        config = step(
            f'patroni = {{ address = "{first.url}", user = "admin", password_file = "{file}" }}', 'timeout = "10s"'
        )
        assert run(lameduck, config)[0] == "timed_out"
        assert first.leads() and not stale.leads() and cluster.written() == {1}


@pytest.mark.parametrize("identity", [{"patroni": {"name": "db-0"}}, {"patroni": {"version": "3.0.2"}}])
def test_a_leader_that_twice_reports_an_unknown_state_is_not_taken_for_another(lameduck, cleanup, identity):
    """A stand-in, since Patroni cannot be made to do that."""

    def answer(request):
        if request.path == "/cluster":
            return Reply.json({"members": [{"name": "db-0", "role": "leader", "api_url": f"{member.url}/patroni"}]})
        if sum(it.path == "/patroni" for it in member.requests) in (1, 3):
            return Reply.json(identity | {"state": "unknown"}, 503)
        return Reply.json(identity | {"state": "running", "role": "primary"})

    member = cleanup.enter_context(Server(answer))
    assert run(lameduck, step(f'patroni = {{ address = "localhost:{member.port}" }}', 'timeout = "3s"'))[0] != "done"

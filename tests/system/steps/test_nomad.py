"""`nomad`, against real Nomad with ACLs and running jobs."""

import json

import pytest

from rig.http import Server
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.servers import forward
from rig.servers.nomad import NAME, NODE_POLICY, POLICY, Nomad
from rig.wait import until

SECOND = 10**9


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Nomad(tmp_path_factory.mktemp("nomad")) as nomad:
        yield nomad


@pytest.fixture
def nomad(server):
    server.reset()
    return server


@pytest.fixture
def env(nomad):
    return {"NOMAD_ADDR": nomad.url, "NOMAD_TOKEN": nomad.create_token(POLICY)}


def eligible(nomad):
    return nomad.node()["SchedulingEligibility"] == "eligible"


def test_it_waits_for_the_task_across_a_crash_and_undoes(start_agent, nomad, env):
    nomad.run_job("web", namespace="shop", slow=True)
    agent = start_agent(step('nomad = { deadline = "1s" }'), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 allocation left; shop/web.main[0] is stopping")
    agent.kill9()
    agent.start()
    wait_for_detail(agent, "1 allocation left")
    nomad.release("web")
    agent.wait_for_state("drained")
    assert (nomad.running(), eligible(nomad)) == (set(), False)
    agent.cli("undrain", check=True)
    assert eligible(nomad)


def test_the_deadline_is_within_the_time_left_and_cancel_ends_the_drain(start_agent, nomad, env):
    nomad.run_job("report", "batch")
    agent = start_agent(step("nomad = {}", 'timeout = "10m"'), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "default/report.main[0] is a batch job")
    assert 400 * SECOND < nomad.node()["DrainStrategy"]["Deadline"] <= 555 * SECOND
    agent.cli("undrain", check=True)
    assert (nomad.node()["DrainStrategy"], eligible(nomad), nomad.running()) == (None, True, {"report"})


def test_a_teardown_waits_for_no_job(lameduck, nomad, env):
    nomad.run_job("report", "batch")
    text = step(f'nomad = {{ node = "{NAME}" }}')
    lameduck.run("run", "--dry-run", "-c", lameduck.config(text), env=env, check=True)
    assert eligible(nomad)
    assert run(lameduck, text, "--teardown", env=env) == ("done", f"{NAME} drained")
    assert nomad.running() == set()
    assert run(lameduck, step(f'nomad = {{ node = "{nomad.node_id[:8]}" }}'), env=env)[0] == "done"


def test_doctor_counts_allocations_and_changes_nothing(lameduck, nomad, env):
    nomad.run_job("web")
    found = lameduck.run("doctor", "-c", lameduck.config(step("nomad = {}")), env=env).stdout
    assert f"{NAME} at {nomad.url}: 1 allocation to drain" in " ".join(found.split())
    assert eligible(nomad)


def test_a_node_that_was_made_eligible_by_hand_is_drained_again(start_agent, nomad, env):
    agent = start_agent(step('nomad = { deadline = "1s" }') + WITNESS, env)
    assert [drain_and_count(agent), drain_and_count(agent)] == [1, 1]
    eligibility = f"/v1/node/{nomad.node_id}/eligibility"
    nomad.api("POST", eligibility, {"Eligibility": "eligible"})
    assert (drain_and_count(agent), eligible(nomad)) == (2, False)
    agent.cli("undrain", check=True)
    assert eligible(nomad)

    # Work that came meanwhile counts, although the node is closed again.
    assert drain_and_count(agent) == 3
    nomad.api("POST", eligibility, {"Eligibility": "eligible"})
    nomad.run_job("web")
    nomad.api("POST", eligibility, {"Eligibility": "ineligible"})
    assert (drain_and_count(agent), nomad.running()) == (4, set())


def test_an_operators_ineligibility_stays(start_agent, nomad, env):
    nomad.api("POST", f"/v1/node/{nomad.node_id}/eligibility", {"Eligibility": "ineligible"})
    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", check=True)
    agent.cli("undrain", check=True)
    assert not eligible(nomad)


def test_an_ineligible_node_with_work_is_drained_and_stays_ineligible(start_agent, nomad, env):
    nomad.run_job("report", "batch")
    nomad.api("POST", f"/v1/node/{nomad.node_id}/eligibility", {"Eligibility": "ineligible"})
    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 allocation left")
    agent.cli("undrain", check=True)
    assert (nomad.node()["DrainStrategy"], eligible(nomad)) == (None, False)


def test_an_operators_drain_is_followed_and_left_alone(start_agent, nomad, env):
    nomad.run_job("report", "batch")
    drain = f"/v1/node/{nomad.node_id}/drain"
    nomad.api("POST", drain, {"DrainSpec": {"Deadline": 3600 * SECOND}})
    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "a drain that somebody else began")
    agent.cli("undrain", check=True)
    assert nomad.node()["DrainStrategy"]["Deadline"] == 3600 * SECOND

    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 allocation left")
    nomad.api("POST", drain, {"DrainSpec": None})
    assert agent.wait_for_state("failed")["steps"][0]["detail"] == f"somebody cancelled the drain of {NAME}"


def test_system_jobs_that_an_operators_drain_ignores_are_stopped_after_it(start_agent, nomad, env):
    nomad.run_job("logs", "system")
    nomad.run_job("report", "batch")
    nomad.api("POST", f"/v1/node/{nomad.node_id}/drain", {"DrainSpec": {"IgnoreSystemJobs": True}})
    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "a drain that somebody else began")
    nomad.release("report")
    agent.wait_for_state("drained")
    agent.cli("undrain", check=True)
    assert (nomad.running(), eligible(nomad)) == (set(), False)


@pytest.mark.parametrize("asked_again", [False, True])
def test_a_node_stays_as_whoever_cancelled_the_drain_left_it(start_agent, nomad, env, asked_again):
    nomad.run_job("report", "batch")
    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 allocation left")
    nomad.api("POST", f"/v1/node/{nomad.node_id}/drain", {"DrainSpec": None, "MarkEligible": False})
    agent.wait_for_state("failed")
    if asked_again:
        agent.cli("drain", "--no-wait", check=True)
        until(lambda: nomad.node()["DrainStrategy"])
    agent.cli("undrain", check=True)
    assert not eligible(nomad)


def test_mistakes_name_the_address_and_the_fix(lameduck, nomad, env):
    def fails(table, **more):
        state, detail = run(lameduck, step(f"nomad = {table}"), env=env | more)
        assert state == "failed" and nomad.url in detail
        return detail

    assert "has no node `typo`; set `node`" in fails('{ node = "typo" }')
    for token in ("", "0e0e0e0e-0000-4000-8000-000000000000", nomad.create_token(POLICY.replace("write", "read"))):
        assert "set `token_file` or NOMAD_TOKEN" in fails("{}", NOMAD_TOKEN=token)
    one_namespace = nomad.create_token(NODE_POLICY + 'namespace "default" { policy = "read" }')
    assert "would hide allocations" in fails("{}", NOMAD_TOKEN=one_namespace)
    assert eligible(nomad)

    url = f"http://127.0.0.1:{free_port()}"
    assert "NOMAD_ADDR" in waits_with(lameduck, step(f'nomad = {{ address = "{url}" }}'), f"cannot reach {url}")


def test_the_example_keeps_system_jobs_and_purges_once_the_run_is_a_terminate(start_agent, lameduck, tmp_path):
    with Nomad(tmp_path) as nomad:
        nomad.run_job("logs", "system")
        nomad.run_job("web")
        token = lameduck.write("token", nomad.create_token(POLICY) + "\n")
        replacements = {
            "http://127.0.0.1:4646": nomad.url,
            "/etc/lameduck/nomad.token": token,
            'stop_units = ["nomad.service"]': 'run = "echo stopped"',
        }
        agent = start_agent(example("nomad.toml", replacements))
        agent.cli("drain", "--kind", "stop", check=True)
        assert nomad.running() == {"logs"}
        created = nomad.node()["CreateIndex"]
        agent.cli("drain", "--kind", "terminate", check=True)
        details = [step["detail"] for step in agent.status()["run"]["steps"]]
        assert details == [f"{NAME} drained", f"{NAME} drained and purged", "stopped"]
        # A client that still runs registers anew.
        assert (nomad.node() or {}).get("CreateIndex") != created


def test_a_token_that_hides_allocations_still_drains_a_machine_that_goes_regardless(lameduck, nomad, env):
    env |= {"NOMAD_TOKEN": nomad.create_token(NODE_POLICY)}
    assert (run(lameduck, step("nomad = {}"), env=env)[0], eligible(nomad)) == ("failed", True)
    state, detail = run(lameduck, step("nomad = {}"), "--deadline", "2m", env=env)
    assert (state, eligible(nomad)) == ("failed", False) and "would hide allocations" in detail


def test_a_list_of_allocations_past_the_size_limit_is_read_in_pages(start_agent, tmp_path):
    with Nomad(tmp_path) as nomad:
        for number in range(5):
            nomad.run_job(f"large-{number}", slow=number == 0, VaultNamespace="x" * 3_600_000)
        agent = start_agent(step("nomad = {}"), {"NOMAD_ADDR": nomad.url, "NOMAD_TOKEN": nomad.create_token(POLICY)})
        assert len(json.dumps(nomad.api("GET", f"/v1/node/{nomad.node_id}/allocations"))) > 16 << 20
        agent.cli("drain", "--no-wait", check=True)
        wait_for_detail(agent, "1 allocation left; default/large-0.main[0]")
        nomad.release("large-0")
        agent.wait_for_state("drained")
        assert nomad.running() == set()


def test_a_corrected_step_does_not_purge_the_node_that_it_named_before(start_agent, nomad, env):
    def config(node):
        return step(f'nomad = {{ node = "{node}", purge = true }}', 'when = ["terminate"]', 'timeout = "3s"')

    nomad.run_job("web", slow=True)
    agent = start_agent(config(NAME), env)
    assert agent.cli("drain", "--kind", "terminate").returncode == 1
    nomad.release("web")
    agent.reconfigure(config("typo"))
    assert "has no node `typo`" in agent.cli("drain", "--kind", "terminate").stdout
    assert nomad.node()["Name"] == NAME


def test_a_failed_allocation_is_waited_for_while_a_task_of_it_runs(start_agent, nomad, env):
    def task(name, script, **more):
        config = {"command": "/bin/sh", "args": ["-c", script]}
        return {"Name": name, "Driver": "raw_exec", "Config": config, "LogConfig": {"Disabled": True}, **more}

    started, released = nomad.home / "upload.started", nomad.home / "upload.released"
    upload = f"touch {started}; until [ -e {released} ]; do sleep 0.2; done"
    group = {
        "Name": "main",
        "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
        "Tasks": [task("compute", "exit 1"), task("upload", upload, Lifecycle={"Hook": "poststop"})],
    }
    nomad.api("POST", "/v1/jobs", {"Job": {"ID": "upload", "Type": "batch", "TaskGroups": [group]}})
    until(lambda: started.exists() and nomad.api("GET", "/v1/job/upload/allocations")[0]["ClientStatus"] == "failed")

    agent = start_agent(step("nomad = {}"), env)
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "1 allocation left; ")
    nomad.release("upload")
    agent.wait_for_state("drained")


def test_a_client_that_returns_under_a_new_id_is_purged_too(start_agent, tmp_path_factory, cleanup):
    """Two Nomads behind one address stand for a client whose data was wiped."""
    clients = [cleanup.enter_context(Nomad(tmp_path_factory.mktemp("nomad"))) for _ in range(2)]
    front = cleanup.enter_context(Server(lambda it: forward(clients[0].url, it, {"X-Nomad-Token": clients[0].token})))
    agent = start_agent(step(f'nomad = {{ address = "{front.url}", purge = true }}'))
    while clients:
        agent.cli("drain", "--kind", "terminate", check=True)
        assert f"/v1/node/{clients.pop(0).node_id}/purge" in [request.path for request in front.requests]

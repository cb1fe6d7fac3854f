"""`nomad` lets a client go only once a real Nomad has copied a migrating disk from it."""

import time

import pytest

from rig.last_step import step, wait_for_detail
from rig.servers.nomad import POLICY, Nomad
from rig.wait import until

FILES, SECOND = 20000, 10**9


def set_room(nomad, has_room):
    """Opens or closes the first client, which is the only place for a replacement."""
    eligibility = "eligible" if has_room else "ineligible"
    nomad.api("POST", f"/v1/node/{nomad.node_id}/eligibility", {"Eligibility": eligibility})


class Database:
    """A job on the second of two clients. It fills its disk and runs until `end`. A replacement counts the files."""

    def __init__(self, nomad, **group):
        self.nomad, self.group = nomad, group
        set_room(nomad, False)
        self.deploy("1")
        until((nomad.home / "filled").exists, 60)
        set_room(nomad, True)

    def deploy(self, version):
        home = self.nomad.home
        script = f"""
            cd $NOMAD_ALLOC_DIR/data
            wait_for() {{ while [ -e {home}/filled ] && [ ! -e {home}/$1.released ]; do sleep 0.2; done; }}
            if [ -e {home}/filled ]; then ls | wc -l >{home}/count-{version}; wait_for new; exit; fi
            trap : TERM
            seq {FILES} | xargs touch; touch {home}/filled; wait_for old; exit 1
        """
        task = {"Name": "main", "Driver": "raw_exec", "Config": {"command": "/bin/sh", "args": ["-c", script]}}
        task |= {"LogConfig": {"Disabled": True}, "KillSignal": "SIGTERM", "KillTimeout": 200 * SECOND}
        group = {"Name": "main", "Tasks": [task], "EphemeralDisk": {"Migrate": True}} | self.group
        self.nomad.api("POST", "/v1/jobs", {"Job": {"ID": "db", "TaskGroups": [group]}})

    def end(self):
        self.nomad.release("old")

    def statuses(self):
        return [allocation["ClientStatus"] for allocation in self.nomad.api("GET", "/v1/job/db/allocations")]

    def is_queued(self):
        return self.nomad.api("GET", "/v1/job/db/summary")["Summary"]["main"]["Queued"] > 0

    def files_of(self, version):
        count = self.nomad.home / f"count-{version}"
        return int(until(lambda: count.exists() and count.read_text(), 60))


def failed_database(nomad, update):
    """One whose reschedule is due in 8 s."""
    later = {"Delay": 8 * SECOND, "DelayFunction": "constant", "Unlimited": True}
    database = Database(nomad, RestartPolicy={"Attempts": 0, "Mode": "fail"}, ReschedulePolicy=later, Update=update)
    database.end()
    until(lambda: "failed" in database.statuses())
    return database


@pytest.fixture
def nomad(cleanup, tmp_path):
    nomad = cleanup.enter_context(Nomad(tmp_path))
    nomad.second_url, nomad.second = cleanup.enter_context(nomad.second_client(tmp_path / "second.log"))
    cleanup.callback(nomad.release, "new")
    return nomad


@pytest.fixture
def agent(start_agent, nomad):
    return start_agent(step("nomad = {}"), {"NOMAD_ADDR": nomad.second_url, "NOMAD_TOKEN": nomad.create_token(POLICY)})


@pytest.mark.parametrize("version", ["1", "2"])
def test_the_replacement_has_the_disk_even_if_a_deploy_has_replaced_it_in_turn(nomad, agent, version):
    database = Database(nomad)
    drain = agent.spawn("drain")
    wait_for_detail(agent, "is stopping")
    if version == "2":
        database.deploy(version)
        until(lambda: len(database.statuses()) == 3)
    database.end()
    assert drain.wait() == 0
    nomad.second.kill9()
    assert database.files_of(version) == FILES


@pytest.mark.parametrize("update", [None, {"MaxParallel": 0}], ids=["in a deployment", "outside one"])
def test_a_failed_allocation_keeps_the_client_through_its_reschedule_delay(nomad, agent, update):
    database = failed_database(nomad, update)
    agent.cli("drain", check=True)
    nomad.second.kill9()
    assert database.files_of("1") == FILES


@pytest.mark.parametrize("room_comes", ["while it stops", "afterwards"])
def test_a_disk_with_no_place_to_go_fails_the_step_since_a_later_replacement_starts_empty(nomad, agent, room_comes):
    database = Database(nomad)
    set_room(nomad, False)
    drain = agent.spawn("drain")
    until(database.is_queued)
    if room_comes == "while it stops":
        set_room(nomad, True)
        database.files_of("1")
    database.end()
    assert drain.wait() == 1 and "had no place for default/db.main[0]" in drain.log()
    set_room(nomad, True)
    assert database.files_of("1") == 0
    assert agent.cli("drain").returncode == 1
    agent.cli("undrain", check=True)
    agent.cli("drain", check=True)


def test_a_reschedule_that_waits_for_a_place_keeps_the_client(nomad, agent):
    database = failed_database(nomad, {"MaxParallel": 0})
    set_room(nomad, False)
    drain = agent.spawn("drain")
    until(database.is_queued)
    time.sleep(3)
    assert drain.running
    set_room(nomad, True)
    assert drain.wait() == 0
    nomad.second.kill9()
    assert database.files_of("1") == FILES


@pytest.mark.parametrize("verb", ["fail", "pause"])
def test_a_disk_with_no_place_fails_the_step_though_a_stopped_deployment_queues_nothing(nomad, start_agent, verb):
    env = {"NOMAD_ADDR": nomad.second_url, "NOMAD_TOKEN": nomad.create_token(POLICY)}
    agent = start_agent(step('nomad = { deadline = "3s" }'), env)
    database = Database(nomad, Update={"MaxParallel": 1, "MinHealthyTime": 120 * SECOND})
    deployment = nomad.api("GET", "/v1/job/db/deployment")["ID"]
    nomad.api("POST", f"/v1/deployment/{verb}/{deployment}", {"DeploymentID": deployment, "Pause": True})
    set_room(nomad, False)
    drain = agent.spawn("drain")
    wait_for_detail(agent, "is stopping")
    time.sleep(2)
    database.end()
    assert drain.wait() == 1 and "had no place for default/db.main[0]" in drain.log()
    nomad.api("DELETE", "/v1/job/db")
    until(lambda: not database.is_queued())
    agent.cli("drain", check=True)


def test_a_disk_with_no_place_does_not_end_the_wait_for_another(nomad, agent):
    database = Database(nomad, Update={"MaxParallel": 0})
    config = {"command": "/bin/sleep", "args": ["300"]}
    task = {"Name": "main", "Driver": "raw_exec", "Config": config, "LogConfig": {"Disabled": True}}
    group = {"Name": "main", "Tasks": [task], "EphemeralDisk": {"Migrate": True}, "Update": {"MaxParallel": 0}}
    pin = {"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": "worker-2"}
    nomad.api("POST", "/v1/jobs", {"Job": {"ID": "cache", "Constraints": [pin], "TaskGroups": [group]}})
    until(lambda: [it["ClientStatus"] for it in nomad.api("GET", "/v1/job/cache/allocations")] == ["running"])

    drain = agent.spawn("drain")
    until(lambda: len(database.statuses()) == 2)
    time.sleep(3)
    database.end()
    assert drain.wait() == 1 and "had no place for default/cache.main[0]" in drain.log()
    nomad.second.kill9()
    assert database.files_of("1") == FILES

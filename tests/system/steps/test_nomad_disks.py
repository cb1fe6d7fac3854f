"""`nomad` lets a client go only once a real Nomad has copied a migrating disk from it."""

import pytest

from rig.last_step import step, wait_for_detail
from rig.servers.nomad import POLICY, Nomad
from rig.wait import until

FILES, SECOND = 20000, 10**9


class Database:
    """A job on the second of two clients. It fills its disk and runs until `end`. A replacement counts the files."""

    def __init__(self, nomad, **group):
        self.nomad, self.group = nomad, group
        eligibility = f"/v1/node/{nomad.node_id}/eligibility"
        nomad.api("POST", eligibility, {"Eligibility": "ineligible"})
        self.deploy("1")
        until((nomad.home / "filled").exists, 60)
        nomad.api("POST", eligibility, {"Eligibility": "eligible"})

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

    def files_of(self, version):
        count = self.nomad.home / f"count-{version}"
        return int(until(lambda: count.exists() and count.read_text(), 60))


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
    later = {"Delay": 8 * SECOND, "DelayFunction": "constant", "Unlimited": True}
    database = Database(nomad, RestartPolicy={"Attempts": 0, "Mode": "fail"}, ReschedulePolicy=later, Update=update)
    database.end()
    until(lambda: "failed" in database.statuses())
    agent.cli("drain", check=True)
    nomad.second.kill9()
    assert database.files_of("1") == FILES


def test_a_disk_with_no_place_to_go_fails_the_step_since_a_later_replacement_starts_empty(nomad, agent):
    database = Database(nomad)
    eligibility = f"/v1/node/{nomad.node_id}/eligibility"
    nomad.api("POST", eligibility, {"Eligibility": "ineligible"})
    drain = agent.spawn("drain")
    wait_for_detail(agent, "is stopping")
    database.end()
    assert drain.wait() == 1 and "has no place for default/db.main[0]" in drain.log()
    nomad.api("POST", eligibility, {"Eligibility": "eligible"})
    assert database.files_of("1") == 0
    agent.cli("drain", check=True)

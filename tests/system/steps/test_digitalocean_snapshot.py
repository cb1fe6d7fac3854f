"""`digitalocean_snapshot`, against a stand-in."""

import time

import pytest

from rig.http import Reply
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.wait import until
from standins.digitalocean import DROPLET, TOKEN, DigitalOcean


@pytest.fixture
def cloud(cleanup):
    return cleanup.enter_context(DigitalOcean())


def config(url, droplet=DROPLET, token=TOKEN, *keys):
    variables = f'env = {{ DIGITALOCEAN_TOKEN = "{token}", DIGITALOCEAN_API_URL = "{url}" }}'
    return step(f"digitalocean_snapshot = {{ droplet = {droplet} }}", variables, *keys)


def test_the_example_snapshots_this_droplet(lameduck, cloud):
    cloud.outcome = "completed"
    text = example("digitalocean-snapshot.toml", {"/etc/lameduck/digitalocean.token": lameduck.write("token", TOKEN)})
    text += f'api_url = "{cloud.url}"\nmetadata_url = "{cloud.url}"'
    lameduck.run("run", "--dry-run", "-c", lameduck.config(text), check=True)
    assert cloud.actions == []
    state, detail = run(lameduck, text)
    [snapshot] = cloud.snapshots
    assert snapshot["name"].startswith("final-2")
    assert (state, detail) == ("done", f"took snapshot {snapshot['name']}")


def test_it_waits_for_the_snapshot_and_takes_no_second_after_a_crash(start_agent, cloud):
    agent = start_agent(config(cloud.url))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"of droplet {DROPLET} is in-progress")
    agent.kill9()
    cloud.finish()
    agent.start()
    agent.wait_for_state("drained")
    assert len(cloud.actions) == 1


def test_a_snapshot_from_before_a_boot_does_not_count(start_agent, cloud):
    cloud.outcome = "completed"
    agent = start_agent(config(cloud.url))
    agent.cli("drain", "--kind", "terminate", check=True)
    # Names are by the second, which no real boot is as quick as.
    cloud.snapshots[0]["name"] = "earlier"
    agent.stop()
    agent.start_after_boot()
    agent.cli("drain", "--kind", "terminate", check=True)
    assert len(cloud.snapshots) == 2


def test_a_lost_answer_takes_no_second_snapshot(lameduck, cloud):
    cloud.snapshots = [{"id": number, "name": f"old-{number}"} for number in range(250)]
    cloud.outcome, cloud.lose_next_answer = "completed", True
    cloud.inject(Reply(429, headers={"Retry-After": "1"}))
    assert run(lameduck, config(cloud.url))[0] == "done"
    assert len(cloud.actions) == 1


def test_someone_elses_snapshot_is_waited_out_and_not_taken_for_ours(start_agent, cloud):
    cloud.begin("snapshot", "nightly")
    agent = start_agent(config(cloud.url))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "is busy with snapshot")
    cloud.finish()
    until(lambda: len(cloud.actions) == 2)
    cloud.finish()
    agent.wait_for_state("drained")
    assert [snapshot["name"][:6] for snapshot in cloud.snapshots] == ["nightl", "web-1-"]


def test_a_failed_snapshot_fails_the_step_and_a_retry_takes_another(lameduck, cloud):
    cloud.outcome = "errored"
    state, detail = run(lameduck, config(cloud.url, DROPLET, TOKEN, "retries = 1", 'retry_delay = "10ms"'))
    assert state == "failed"
    assert f"failed (action {cloud.actions[1]['id']})" in detail


@pytest.mark.parametrize(
    ("droplet", "token", "expected"),
    [(DROPLET, "dop_v1_wrong", "use a token with the scopes"), (7, TOKEN, "has no droplet 7; correct `droplet`")],
)
def test_a_wrong_token_or_droplet_fails_at_once(lameduck, cloud, droplet, token, expected):
    state, detail = run(lameduck, config(cloud.url, droplet, token))
    assert state == "failed"
    assert cloud.url in detail and expected in detail and token not in detail


def test_an_unreachable_api_is_named(lameduck):
    url = f"http://127.0.0.1:{free_port()}"
    assert "`api_url`" in waits_with(lameduck, config(url), f"cannot reach {url}")


def test_a_snapshot_that_was_deleted_is_taken_again(start_agent, cloud):
    cloud.outcome = "completed"
    agent = start_agent(config(cloud.url) + WITNESS)
    assert [drain_and_count(agent), drain_and_count(agent), len(cloud.actions)] == [1, 1, 1]
    cloud.snapshots.clear()
    assert (drain_and_count(agent), len(cloud.snapshots)) == (2, 1)


def test_a_step_that_runs_again_takes_a_new_snapshot(start_agent, cloud):
    cloud.outcome = "completed"
    agent = start_agent(config(cloud.url, DROPLET, TOKEN, 'max_age = "0s"'))
    for _ in range(2):
        agent.cli("drain", check=True)
    assert len({snapshot["name"] for snapshot in cloud.snapshots}) == 2


def test_a_snapshot_of_the_droplet_that_the_step_named_before_does_not_count(start_agent, cloud, cleanup):
    other = cleanup.enter_context(DigitalOcean(droplet=7))
    agent = start_agent(config(other.url, 7, TOKEN, 'timeout = "2s"'))
    assert agent.cli("drain").returncode == 1
    # Somebody else's action, with the id of the one that the step began.
    cloud.begin("resize")
    cloud.finish()
    cloud.outcome = "completed"
    agent.reconfigure(config(cloud.url))
    agent.cli("drain", check=True)
    assert len(cloud.snapshots) == 1


def test_a_snapshot_from_before_an_earlier_step_ran_again_does_not_count(start_agent, cloud, tmp_path):
    stopped = tmp_path / "stopped"
    stop = f'[[step]]\nname = "stop"\nrun = "touch {stopped}"\ncheck = "test -e {stopped}"\n'
    agent = start_agent(stop + config(cloud.url, DROPLET, TOKEN, 'timeout = "5s"'))
    assert agent.cli("drain").returncode != 0
    cloud.finish()
    cloud.outcome = "completed"
    stopped.unlink()
    agent.cli("drain", check=True)
    assert len(cloud.snapshots) == 2


def test_a_retry_for_the_same_request_takes_no_second_snapshot_whatever_max_age(start_agent, cloud):
    keys = ('max_age = "0s"', 'timeout = "2s"', "retries = 100", 'retry_delay = "10ms"')
    agent = start_agent(config(cloud.url, DROPLET, TOKEN, *keys))
    drain = agent.spawn("drain")
    until(lambda: cloud.actions)
    attempts = agent.status()["run"]["steps"][0]["attempts"]
    until(lambda: agent.status()["run"]["steps"][0]["attempts"] > attempts + 1)
    cloud.finish()
    assert drain.wait() == 0 and len(cloud.actions) == 1


def test_max_age_counts_from_when_the_snapshot_began(start_agent, cloud):
    agent = start_agent(config(cloud.url, DROPLET, TOKEN, 'max_age = "4s"'))
    drain = agent.spawn("drain")
    until(lambda: cloud.actions)
    time.sleep(4)
    cloud.outcome = "completed"
    cloud.finish()
    assert drain.wait() == 0
    agent.cli("drain", check=True)
    assert len(cloud.snapshots) == 2


def test_a_snapshot_that_was_deleted_before_the_retry_is_taken_again(start_agent, cloud):
    agent = start_agent(config(cloud.url, DROPLET, TOKEN, 'timeout = "5s"'))
    assert agent.cli("drain").returncode == 1
    cloud.finish()
    cloud.snapshots.clear()
    cloud.outcome = "completed"
    agent.cli("drain", check=True)
    assert len(cloud.snapshots) == 1

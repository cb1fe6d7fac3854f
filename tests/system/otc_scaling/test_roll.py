"""`lameduck roll otc-scaling`, against a stand-in that keeps state."""

import re
import subprocess

import pytest

from rig import binary, tools
from rig.http import DROP, HANG, Reply
from rig.paths import PROJECT as SOURCE
from rig.wait import until
from standins.otc_group import REMOVAL, Machine
from standins.otc_scaling import ACCESS_KEY, PROJECT, SECRET_KEY, OtcScaling

ROLL = ("roll", "otc-scaling", "--group", "web")


@pytest.fixture
def cloud(cleanup, lameduck):
    """Three machines on `v1`, in a group that has moved to `v2`. Their hooks are answered for them."""
    cloud = cleanup.enter_context(OtcScaling())
    cloud.group.configuration, cloud.group.answer = "v2", "CONTINUE"
    lameduck.env |= {
        "OS_ACCESS_KEY": ACCESS_KEY,
        "OS_SECRET_KEY": SECRET_KEY,
        "OS_PROJECT_ID": PROJECT,
        "OS_AUTH_URL": f"{cloud.url}/v3",
        "LAMEDUCK_INTERVAL": "20ms",
    }
    return cloud


@pytest.fixture
def group(cloud):
    return cloud.group


def changes(cloud):
    return [request for request in cloud.requests if request.method != "GET"]


def assert_restored(group, configurations, capacity=3):
    assert [machine.configuration for machine in group.machines] == configurations
    assert (group.min, group.desired, group.max, group.tags) == (1, capacity, capacity, {})
    assert group.fewest_serving == capacity


@pytest.mark.parametrize(("surge", "most"), [("1", 4), ("2", 5), ("9", 6)])
def test_it_replaces_every_machine_within_the_surge(lameduck, cloud, group, surge, most):
    done = lameduck.run(*ROLL, "--surge", surge, check=True)
    assert_restored(group, ["v2"] * 3)
    assert group.most_machines == most
    assert "3 of 3 machines in web on an old configuration" in done.stdout and "removing web-2" in done.stdout
    before = len(changes(cloud))
    lameduck.run(*ROLL, check=True)
    assert len(changes(cloud)) == before


def test_it_waits_for_a_real_agent_to_drain(lameduck, start_agent, cloud, group, tmp_path):
    group.answer = None
    for machine in group.machines[1:]:
        machine.configuration = "v2"
    agent = start_agent(f"""
        otc_scaling = {{ metadata_url = "{cloud.url}", endpoint_url = "{cloud.url}", interval = "100ms" }}
        step = [{{ name = "work", wait_for = "test -e {tmp_path}/done", interval = "100ms" }}]
    """)
    roll = lameduck.spawn(*ROLL)
    agent.wait_for_state("draining")
    until(lambda: "waiting for web-1 to drain and go" in roll.stdout())
    assert roll.running
    (tmp_path / "done").touch()
    assert roll.wait() == 0
    assert cloud.callbacks == ["CONTINUE"]
    assert_restored(group, ["v2"] * 3)


def test_killed_after_every_change_it_still_ends_the_same(lameduck, cloud, group):
    made, handle = [], cloud.handle

    def never_confirm_a_change(request):
        reply = handle(request)
        if request.method == "GET" or reply.status >= 300:
            return reply
        made.append(request)
        return HANG

    cloud.handle = never_confirm_a_change
    while True:
        before, roll = len(made), lameduck.spawn(*ROLL)
        until(lambda: len(made) > before or not roll.running, interval=0.01)  # noqa: B023
        if len(made) == before:
            break
        roll.kill9()
    assert roll.wait() == 0
    assert len(made) >= 8 and any("resuming" in process.stdout() for process in lameduck.spawned)
    assert_restored(group, ["v2"] * 3)
    assert (group.most_machines, len(group.gone)) == (4, 3)


def test_outages_and_a_busy_group_are_waited_out(lameduck, cloud, group):
    busy = Reply.json({"error": {"code": "AS.2047", "message": "The AS group is in active status."}}, 400)
    cloud.inject(Reply(503), times=2)
    cloud.inject(DROP, when=lambda request: request.method == "PUT")
    cloud.inject(busy, when=lambda request: "scaling_group_instance" in request.path and request.method == "POST")
    lameduck.run(*ROLL, check=True)
    assert_restored(group, ["v2"] * 3)


@pytest.mark.parametrize(
    ("fault", "value", "saying"),
    [
        ("new_health", "ERROR", "the new machine web-4 is unhealthy"),
        ("sold_out", True, "failed: sold out"),
        ("quota", 3, "AS.2045"),
    ],
)
def test_a_machine_that_does_not_come_up_costs_no_old_one(lameduck, group, fault, value, saying):
    healthy = getattr(group, fault)
    setattr(group, fault, value)
    done = lameduck.run(*ROLL)
    assert done.returncode == 1
    assert saying in done.stderr
    assert_restored(group, ["v1"] * 3)
    setattr(group, fault, healthy)
    lameduck.run(*ROLL, check=True)
    assert_restored(group, ["v2"] * 3)


def test_a_failed_drain_stops_the_roll(lameduck, group):
    group.answer = "ABANDON"
    done = lameduck.run(*ROLL)
    assert done.returncode == 1
    assert f"{group.gone[0].name} did not drain" in done.stderr
    assert_restored(group, ["v1", "v1", "v2"])


def test_settle_catches_a_machine_that_turns_bad(lameduck, group):
    roll = lameduck.spawn(*ROLL, "--settle", "10m")
    until(lambda: "to stay healthy for 10m" in roll.stdout())
    group.machines[-1].health = "ERROR"
    assert roll.wait() == 1
    assert_restored(group, ["v1"] * 3)


def test_a_drain_that_never_ends_gives_no_verdict_and_resumes(lameduck, group):
    group.answer = None
    first = lameduck.spawn(*ROLL)
    until(lambda: "to drain and go" in first.stdout())
    first.kill9()

    def timed_out_on_the_drain():
        # On a busy host, so short a time can also run out at the first look.
        done = lameduck.run(*ROLL, "--timeout", "1s")
        assert done.returncode == 3
        return "to drain and go. Run the roll again" in done.stderr

    until(timed_out_on_the_drain)
    assert group.tags == {"lameduck-roll": "min-1-desired-3-max-3-to-4"}
    group.answer = "CONTINUE"
    lameduck.run(*ROLL, check=True)
    assert_restored(group, ["v2"] * 3)


def test_a_group_that_was_resized_since_an_interrupted_roll_is_left_alone(lameduck, cloud, group):
    group.tags["lameduck-roll"] = "min-1-desired-2-max-2"
    group.min, group.max = 3, 10
    done = lameduck.run(*ROLL)
    assert (done.returncode, changes(cloud)) == (1, [])
    assert "resized during the roll, to min-3-desired-3-max-10" in done.stderr
    group.tags.clear()
    lameduck.run(*ROLL, check=True)
    assert (group.min, group.desired, group.max) == (3, 3, 10)


def test_a_scale_out_within_the_surge_is_not_taken_back(lameduck, cloud, group):
    group.max = 10
    roll = lameduck.spawn(*ROLL, "--surge", "5", "--settle", "1m")
    until(lambda: "stay healthy" in roll.stdout())
    with cloud.state:
        group.resize(group.min, 8, group.max)
    assert (roll.wait(), group.desired, group.gone) == (1, 8, [])


def test_going_back_removes_the_machine_that_the_roll_has_added(lameduck, cloud, group):
    for number, machine in enumerate(group.machines):
        machine.id, machine.added, machine.configuration = str(number), 0, "v2" if number else "v1"
    cloud.inject(Reply(403), when=lambda request: request.path.endswith(f"instance/{group.id}/action"))
    done = lameduck.run(*ROLL)
    assert done.returncode == 1 and "has its original size" in done.stderr, done.stderr
    assert [machine.name for machine in group.gone] == ["web-4"]


def test_each_stage_has_the_whole_timeout(lameduck, group):
    group.pace = 1
    for machine in group.machines[1:]:
        machine.configuration = "v2"
    lameduck.run(*ROLL, "--settle", "4s", "--timeout", "5s", check=True)


def test_a_large_group_is_read_whole_and_a_machine_added_by_hand_stays(lameduck, group):
    group.machines[:0] = [Machine("pet", None), *(Machine(f"new-{number}", "v2") for number in range(100))]
    group.machines += [Machine(f"old-{number}", "v1") for number in range(9)]
    group.desired = group.max = group.fewest_serving = 113
    done = lameduck.run(*ROLL, "--surge", "12", check=True)
    assert "1 with no configuration, counted as added by hand and left in place: pet\n" in done.stdout
    assert_restored(group, [None] + ["v2"] * 112, capacity=113)


def delete_configuration(group):
    for machine in group.machines:
        machine.configuration = None


@pytest.mark.parametrize(
    ("prepare", "args", "code", "saying"),
    [
        (lambda group: None, ["--dry-run"], 0, "web-1, web-2, web-3"),
        (lambda group: group.hooks.clear(), [], 1, "pass --without-hook"),
        (lambda group: setattr(group, "default_result", "CONTINUE"), [], 1, "set its default result to ABANDON"),
        (lambda group: setattr(group, "name", "web-2"), [], 1, 'no scaling group "web"'),
        (lambda group: setattr(group, "status", "PAUSED"), [], 1, "the group is PAUSED"),
        (lambda group: setattr(group.machines[2], "protected", True), [], 1, "web-3 is protected"),
        (lambda group: None, ["--surge", "0"], 2, "--surge"),
        (delete_configuration, [], 1, "all 3 count as added by hand"),
        (delete_configuration, ["--dry-run"], 1, "all 3 count as added by hand"),
        (lambda group: group.machines.clear() or setattr(group, "desired", 0), [], 0, "0 of 0 machines"),
    ],
)
def test_what_changes_nothing(lameduck, cloud, group, prepare, args, code, saying):
    prepare(group)
    done = lameduck.run(*ROLL, *args)
    assert (done.returncode, changes(cloud)) == (code, [])
    assert saying in done.stdout + done.stderr


def test_two_groups_of_one_name_need_an_id(lameduck, cloud, group):
    cloud.groups[0].name = "web"
    assert group.id in lameduck.run(*ROLL).stderr
    assert changes(cloud) == []
    lameduck.run(*ROLL[:-1], group.id, "--endpoint-url", cloud.url, "--surge", "3", check=True)
    assert_restored(group, ["v2"] * 3)


def test_a_refused_key_fails_at_once(lameduck, cloud):
    done = lameduck.run(*ROLL, env={"OS_SECRET_KEY": "wrong-secret"})
    assert done.returncode == 1
    assert f"{cloud.url} refused the credentials" in done.stderr and "wrong-secret" not in done.stderr


@pytest.mark.parametrize("program", ["terraform", "tofu"])
def test_the_examples_resource_rolls_when_the_configuration_changes(lameduck, cloud, group, tmp_path, program):
    """OTC's provider is not at hand, so variables stand for its resources."""
    example = SOURCE / "packaging/terraform/examples/otc-scaling"
    text = (example / "roll.tf").read_text()
    text = re.sub(r"(?m)^ *depends_on.*$", "", text).replace("opentelekomcloud_as_group_v1.web", "var.group")
    lameduck.write("main.tf", text + 'variable "group" { type = map(string) }\n')
    env = lameduck.env | tools.environment(tmp_path) | {"PATH": f"{binary.path().parent}:{tools.PATH}"}

    def terraform(*args):
        done = subprocess.run([program, *args], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    terraform("fmt", "-check", example)
    terraform("init")
    for configuration in ["v1", "v2"]:
        group.configuration = configuration
        terraform(
            "apply", "-auto-approve", f'-var=group={{id="{group.id}",scaling_configuration_id="{configuration}"}}'
        )
        assert_restored(group, [configuration] * 3)


def test_a_hook_that_is_deleted_between_two_waves_stops_the_roll(lameduck, cloud, group):
    roll = lameduck.spawn(*ROLL, "--settle", "2s")
    until(lambda: group.gone)
    with cloud.state:
        group.hooks.clear()
    assert roll.wait() == 1 and "no INSTANCE_TERMINATING hook `lameduck`" in roll.log()
    assert len(group.gone) == 1


def test_among_several_hooks_only_the_agents_counts(lameduck, group):
    group.hooks = dict.fromkeys(["backup", "drain"], (REMOVAL, 3600))
    assert "hook `lameduck`" in lameduck.run(*ROLL, "--dry-run").stderr
    assert "must answer `drain`" in lameduck.run(*ROLL, "--dry-run", "--hook", "drain", check=True).stdout

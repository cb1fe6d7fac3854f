"""`[otc_scaling]`, against a stand-in."""

import copy
import time

import pytest

from rig.http import DROP, HANG, Reply, Server
from rig.last_step import example
from rig.scripted import Machine, step
from rig.wait import until
from standins.otc_group import LAUNCH, REMOVAL, Group, Hold
from standins.otc_scaling import SECRET_KEY, OtcScaling

WATCHER = "otc_scaling hook"


@pytest.fixture
def cloud(cleanup):
    return cleanup.enter_context(OtcScaling())


def addresses(cloud):
    return f'[otc_scaling]\nmetadata_url = "{cloud.url}"\nendpoint_url = "{cloud.url}"\ninterval = "50ms"\n'


@pytest.fixture
def start(start_agent, cloud, tmp_path):
    """Starts an agent whose one step lasts until `finish`."""
    work = f"""
        [[step]]
        name = "work"
        run = "until [ -s {tmp_path}/exit ]; do sleep 0.1; done; exit $(cat {tmp_path}/exit)"
    """
    return lambda keys="": start_agent(f"{addresses(cloud)}{keys}\n{work}")


@pytest.fixture
def finish(tmp_path):
    return lambda code=0: (tmp_path / "exit").write_text(str(code))


def condition(agent, ok, saying="", part=WATCHER):
    def found():
        now = agent.status()["health"].get(part)
        return now["detail"] if now and now["ok"] == ok and saying in now["detail"] else None

    return until(found, what=f"{part} to say {saying!r}", interval=0.2)


def polls(cloud, count=5, of="scaling_instance_hook"):
    start = len(cloud.requests)
    until(lambda: sum(of in request.path for request in cloud.requests[start:]) >= count)


def test_the_example_drains_and_continues(start_agent, lameduck, cloud, cleanup):
    cloud.has_agency = False
    file = lameduck.write("clouds.yaml", cloud.clouds_yaml(), 0o600)
    changes = {"[otc_scaling]": f'[otc_scaling]\nmetadata_url = "{cloud.url}"', "/etc/lameduck/clouds.yaml": file}
    agent = start_agent(example("otc-scaling.toml", {**changes, "8080": cleanup.enter_context(Server()).port}))
    condition(agent, True, "no notice")
    cloud.scale_in()
    report = agent.wait_for_state("drained")
    assert (report["trigger"], report["kind"], report["instance"]) == ("otc_scaling", "terminate", cloud.me.id)
    until(lambda: cloud.callbacks)
    polls(cloud, 2)
    assert cloud.callbacks == ["CONTINUE"]
    assert agent.status()["run"]["state"] == "drained"
    assert SECRET_KEY not in agent.log()


def test_it_finds_its_group_among_many_and_answers_only_its_own_hook(start, finish, cloud):
    cloud.groups[:0] = [Group(f"other-{number}", 0) for number in range(105)]
    cloud.group.hooks["backup"] = (REMOVAL, 3600)
    agent = start()
    cloud.scale_in()
    agent.wait_for_state("draining")
    polls(cloud)
    assert cloud.callbacks == []
    finish()
    until(lambda: cloud.callbacks)
    assert {name: hold.status for name, hold in cloud.me.holds.items()} == {"lameduck": "CONTINUE", "backup": "HANGING"}


def test_a_short_hook_is_extended_once_and_answered_after_a_crash(start, finish, cloud):
    cloud.group.hooks["lameduck"] = (REMOVAL, 60)
    agent = start()
    cloud.scale_in()
    until(lambda: cloud.callbacks)
    polls(cloud)
    assert cloud.callbacks == ["EXTEND"]
    agent.kill9()
    # As if the hour had nearly passed.
    cloud.me.holds["lameduck"].end = time.time() + 120
    agent.start()
    until(lambda: len(cloud.callbacks) == 2)
    cloud.inject(Reply(503), times=None, when=lambda request: request.method == "PUT")
    finish()
    condition(agent, False, "503", "otc_scaling answer")
    agent.kill9()
    cloud.heal()
    agent.start()
    until(lambda: len(cloud.callbacks) == 3)
    assert cloud.callbacks == ["EXTEND", "EXTEND", "CONTINUE"]


def test_a_hook_that_cannot_be_extended_is_the_deadline_until_it_can(start, cloud):
    cloud.group.hooks["lameduck"], cloud.denied = (REMOVAL, 300), {"EXTEND"}
    agent = start()
    cloud.scale_in()
    condition(agent, False, "as:instanceHooks:action", "otc_scaling answer")
    until(lambda: agent.status()["run"]["seconds_left"] < 300, interval=0.2)
    cloud.denied = set()
    until(lambda: agent.status()["run"]["seconds_left"] > 300, interval=0.2)


def test_a_proxys_page_does_not_pass_for_an_extension(start, cloud):
    cloud.group.hooks["lameduck"] = (REMOVAL, 300)
    cloud.inject(Reply(200, "<html>Sign in</html>"), when=lambda request: request.method == "PUT")
    start()
    cloud.scale_in()
    until(lambda: cloud.callbacks == ["EXTEND"])


def test_calls_that_hang_are_made_again(start, cloud):
    cloud.group.hooks["lameduck"] = (REMOVAL, 300)

    def is_callback(request):
        return request.method == "PUT"

    cloud.inject(HANG, when=is_callback)
    agent = start()
    cloud.scale_in()
    cloud.wait_for_request(is_callback)
    cloud.inject(HANG)
    until(lambda: cloud.callbacks == ["EXTEND"])
    polls(cloud)
    assert agent.log().count("did not answer in time") == 2
    assert agent.status()["run"]["state"] == "draining"


@pytest.mark.parametrize(("keys", "callbacks"), [("", ["ABANDON"]), ('on_failure = "hold"', [])])
def test_a_failed_drain_is_never_continued(start, finish, cloud, keys, callbacks):
    finish(1)
    agent = start(keys)
    cloud.scale_in()
    agent.wait_for_state("failed")
    condition(agent, True, "ABANDON" if callbacks else "left to time out", "otc_scaling answer")
    polls(cloud)
    assert cloud.callbacks == callbacks


def test_a_hook_that_someone_else_ends_does_not_undo_the_drain_even_after_a_restart(start, cloud):
    agent = start()
    cloud.scale_in()
    agent.wait_for_state("draining")
    cloud.me.lingers = 10**6
    cloud.me.holds["lameduck"].status = "CONTINUE"
    polls(cloud)
    agent.restart()
    polls(cloud)
    assert agent.status()["run"]["state"] == "draining"


def test_a_machine_added_by_hand_is_not_terminated(start, cloud):
    cloud.me.configuration = None
    agent = start()
    cloud.scale_in()
    assert agent.wait_for_state("draining")["kind"] == "stop"


def test_having_left_the_named_group_is_no_fault_that_would_keep_it_drained(start, cloud, finish):
    cloud.me.configuration = None
    agent = start('group = "web"')
    condition(agent, True, "no notice")
    cloud.scale_in()
    finish()
    until(lambda: cloud.me not in cloud.group.machines)
    agent.restart()
    condition(agent, True, "no notice")


def test_a_machine_that_moves_to_another_group_answers_that_ones_hook(start, finish, cloud):
    first, second = cloud.group, cloud.groups[0]
    cloud.me.configuration = None
    agent = start()
    finish()
    cloud.scale_in()
    until(lambda: cloud.me not in first.machines)
    with cloud.state:
        cloud.me.state, cloud.me.holds, cloud.me.lingers = "INSERVICE", {}, 12
        second.machines.append(cloud.me)
        second.desired = second.max = 2
        second.remove([cloud.me.id])
    until(lambda: cloud.me.holds["lameduck"].status == "CONTINUE", 15)
    assert agent.status()["run"]["state"] == "drained"


def test_a_group_that_is_refused_hides_no_other(start, cloud):
    refusal = Reply.json({"error": {"code": "AS.0031", "message": "not allowed"}}, 403)
    cloud.inject(refusal, times=10_000, when=lambda request: cloud.groups[0].id in request.path)
    agent = start()
    condition(agent, True, "no notice")
    cloud.scale_in()
    agent.wait_for_state("draining")


def test_a_launch_hook_or_a_neighbours_removal_drains_nothing(start, cloud):
    cloud.group.hooks["warm-up"] = (LAUNCH, 3600)
    cloud.group.hang(cloud.me, LAUNCH)
    cloud.group.hang(cloud.group.machines[1])
    right, wrong = start(), start('hook = "warm-up"')
    condition(wrong, False, "has no INSTANCE_TERMINATING hook `warm-up`")
    condition(right, True, "no notice")
    polls(cloud)
    assert not right.status()["run"] and not wrong.status()["run"]


def test_a_hook_that_is_created_later_is_found(start, cloud):
    hooks, cloud.group.hooks = cloud.group.hooks, {}
    agent = start()
    condition(agent, False, "add one or correct `hook`")
    cloud.group.hooks = hooks
    cloud.scale_in()
    agent.wait_for_state("draining")


@pytest.mark.parametrize(
    ("keys", "saying"),
    [
        ('group = "we"', 'no scaling group "we" in region eu-de'),
        ('group = "web-canary"', "is not in the group web-canary; correct `group`"),
    ],
)
def test_a_wrong_setting_shows_in_status(start, keys, saying):
    condition(start(keys), False, saying)


def test_refused_or_missing_keys_show_in_status(start, lameduck, cloud):
    file = lameduck.write("clouds.yaml", cloud.clouds_yaml("wrong-secret"))
    agent = start(f'clouds_file = "{file}"')
    assert cloud.url in condition(agent, False, "refused the credentials")
    lameduck.write("clouds.yaml", cloud.clouds_yaml())
    condition(agent, True)
    cloud.has_agency = False
    condition(start(), False, "without `clouds_file`, the machine needs an agency")


def test_the_watcher_outlasts_every_fault(start, finish, cloud):
    agent = start()
    for outcome, saying in [
        (Reply(503, "try later"), "503"),
        (Reply(200, "<html>HANGING</html>"), "unexpected reply"),
        (Reply.json({"instance_hanging_info": [{"lifecycle_hook_status": "HANGING"}]}), "unexpected reply"),
        (Reply(200, b"[" * (2 << 20)), "larger than the limit"),
        (DROP, "cannot reach"),
    ]:
        condition(agent, True)
        cloud.inject(outcome, times=None)
        condition(agent, False, saying)
        cloud.heal()
    assert not agent.status()["run"]
    assert agent.log().count("try later") == 1
    cloud.rotate_agency_keys()
    finish()
    cloud.scale_in()
    until(lambda: cloud.callbacks == ["CONTINUE"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('hook = ""', "`hook` must name"),
        ('cloud = "otc"', "`clouds_file`"),
        ('auth_url = "ftp://127.0.0.1"', "http://"),
    ],
)
def test_a_bad_value_is_refused(lameduck, cloud, keys, message):
    done = lameduck.run("check", "-c", lameduck.config(addresses(cloud) + keys))
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("first_kind", ["stop", "terminate"])
def test_a_machine_that_is_added_again_by_hand_drains_afresh(start_agent, cloud, first_kind):
    if first_kind == "stop":
        cloud.me.configuration = None
    member = copy.deepcopy(vars(cloud.me))
    machine = Machine(start_agent(addresses(cloud) + step("work", check=True)))
    polls(cloud)
    cloud.scale_in()
    until(lambda: cloud.callbacks and cloud.me not in cloud.group.machines)
    polls(cloud, 2, of=f"scaling_group_instance/{cloud.group.id}")
    machine.revert("work") if first_kind == "stop" else machine.agent.cli("undrain", check=True)

    vars(cloud.me).update(member, configuration=None)
    cloud.group.machines.append(cloud.me)
    cloud.group.desired += 1
    cloud.scale_in()
    until(lambda: len(cloud.callbacks) == 2)
    assert [entry.details[0] for entry in machine.entries() if entry.event == "start"] == [first_kind, "stop"]


def test_a_second_scale_in_gets_its_checks_though_no_poll_came_between(start_agent, cloud):
    machine = Machine(start_agent(addresses(cloud) + step("work", check=True)))
    cloud.inject(Reply(503), times=None, when=lambda request: request.method == "PUT")
    cloud.scale_in()
    machine.agent.wait_for_state("drained")
    machine.agent.stop()
    cloud.heal()
    machine.revert("work")
    cloud.me.holds["lameduck"] = Hold(time.time() + 3600)
    machine.agent.start()
    until(lambda: cloud.callbacks)
    assert machine.holding() == {"work"}


def test_an_answer_that_an_outage_has_delayed_is_not_given_to_a_later_wait(start_agent, cloud):
    machine = Machine(start_agent(addresses(cloud) + step("work")))
    machine.block("work")
    polls(cloud, 1)
    cloud.scale_in()
    machine.wait_for("start", "work")
    cloud.inject(Reply(503), times=None)
    machine.unblock("work")
    machine.agent.wait_for_state("drained")
    hold = cloud.me.holds["lameduck"]
    hold.key = "a-later-wait"
    cloud.heal()
    cloud.inject(Reply(503), times=None, when=lambda request: request.method == "GET")
    seen = len(cloud.requests)
    until(lambda: any(request.method == "PUT" for request in cloud.requests[seen:]))
    time.sleep(1)
    assert (hold.status, cloud.callbacks) == ("HANGING", [])

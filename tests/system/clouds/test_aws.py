"""`[aws]` against stand-ins for the metadata service and Auto Scaling."""

import signal
import threading
import time

import pytest

from rig.http import HANG, Reply
from rig.wait import until
from standins.aws_api import TARGET_STATE, Hook, Refusal
from standins.aws_imds import INSTANCE, event_time, iso


@pytest.fixture
def start(start_agent, imds, group, work):
    def start(keys="", steps=None, top=""):
        urls = f'metadata_url = "{imds.url}"\nendpoint_url = "{group.url}"'
        return start_agent(f'{top}\n[aws]\n{urls}\ninterval = "100ms"\n{keys}\n{steps or work.step}')

    return start


def outcome(hook):
    return until(lambda: hook.outcome, what="the hook to let go")


def test_heartbeats_hold_the_hook_until_drained_and_no_other_hook_is_touched(start, group, work):
    ours, theirs = Hook(heartbeat_timeout=1, grace=30), Hook()
    group.hooks = {"backup": theirs, "lameduck": ours}
    agent = start()
    group.scale_in()
    work.wait_for("terminate")
    # More than would come within the wait if the agent kept its cautious pace of one in ten seconds.
    until(lambda: len(ours.beats) >= 8, what="heartbeats at the hook's own pace")
    assert ours.holding

    work.finish()
    assert outcome(ours) == "CONTINUE"
    assert theirs.holding and not theirs.beats
    report = agent.wait_for_state("drained")
    assert (report["trigger"], report["instance"]) == ("aws", INSTANCE)


def test_the_hook_is_completed_only_once_the_load_balancers_have_let_go(start, group, work, condition):
    work.finish()
    agent = start()
    group.scale_in(wait=False)
    condition(agent, "aws hook", saying="the instance is Terminating")
    group.begin_wait()
    assert outcome(group.hooks["lameduck"]) == "CONTINUE"


def test_the_hooks_own_limit_is_the_deadline(start, group):
    group.hooks["lameduck"].global_timeout = 200
    agent = start()
    group.scale_in()
    agent.wait_for_state("draining")
    until(lambda: 0 < agent.status()["run"]["seconds_left"] <= 200, interval=0.2)


def test_a_failed_drain_abandons_the_hook(start, group, work):
    work.finish(1)
    agent = start()
    group.scale_in()
    assert outcome(group.hooks["lameduck"]) == "ABANDON"
    agent.wait_for_state("failed")


def test_a_failed_drain_can_hold_the_hook_until_it_is_repaired(start, group, work, condition):
    agent = start('on_failure = "hold"')
    group.scale_in()
    until(lambda: group.hooks["lameduck"].beats)
    work.finish(1)
    condition(agent, "aws hook", saying="left to time out")
    assert not group.calls("CompleteLifecycleAction")

    work.finish(0)
    agent.cli("drain", check=True)
    assert outcome(group.hooks["lameduck"]) == "CONTINUE"


def test_heartbeats_and_the_answer_resume_after_a_crash(start, group, work):
    hook = group.hooks["lameduck"]
    agent = start()
    group.scale_in()
    work.wait_for("terminate")
    agent.kill9()
    restarted = time.monotonic()
    agent.start()
    until(lambda: hook.beats and hook.beats[-1] > restarted)

    group.inject(Reply(503), times=None)
    work.finish()
    agent.wait_for_state("drained")
    agent.kill9()
    group.heal()
    agent.start()
    assert outcome(hook) == "CONTINUE"
    assert work.history() == ["terminate", "terminate"]


def test_the_answer_outlasts_throttling_expired_credentials_and_a_proxys_page(start, imds, group, work):
    agent = start()
    group.scale_in()
    until(lambda: group.hooks["lameduck"].beats)
    old = imds.credentials
    imds.rotate_credentials()
    for reply in (Refusal("Throttling", "Rate exceeded").reply, Reply(200, "<html>Sign in</html>")):
        group.inject(reply)
    work.finish()
    assert outcome(group.hooks["lameduck"]) == "CONTINUE"
    assert not any(secret in agent.log() for secret in (old["SecretAccessKey"], old["Token"], *imds.tokens))


def test_a_missing_permission_is_named_and_does_not_stop_the_drain(start, group, work, condition):
    group.denied = {"DescribeLifecycleHooks"}
    agent = start()
    group.scale_in()
    condition(agent, "aws hook", ok=False, saying="allow autoscaling:DescribeLifecycleHooks")
    assert group.hooks["lameduck"].beats
    work.finish()
    assert outcome(group.hooks["lameduck"]) == "CONTINUE"


def test_a_group_without_our_hook_still_drains_and_says_so(start, group, work, condition):
    group.hooks = {"backup": Hook(), "lameduck": Hook(transition="autoscaling:EC2_INSTANCE_LAUNCHING")}
    work.finish()
    agent = start()
    group.scale_in()
    agent.wait_for_state("drained")
    assert "one of: backup" in condition(agent, "aws hook", ok=False, saying="no termination hook `lameduck`")
    assert not group.calls("CompleteLifecycleAction")


def test_warm_pools_standby_and_unasked_advice_drain_nothing(start, imds, group, polled):
    imds.items["events/recommendations/rebalance"] = {"noticeTime": iso(0)}
    imds.items[TARGET_STATE] = None
    agent = start()
    for state in (None, "Warmed:Stopped", "Warmed:Running", "Warmed:Hibernated", "InService", "Standby", "Detached"):
        imds.items[TARGET_STATE] = state
        polled(imds, TARGET_STATE)
    assert not agent.status()["run"]
    assert not group.requests


def test_rebalance_advice_drains_if_asked_and_the_interruption_joins_its_run(start, imds, work):
    agent = start("rebalance = true")
    imds.items["events/recommendations/rebalance"] = {"noticeTime": iso(0)}
    work.wait_for("stop")
    run = agent.status()["run"]["run"]
    imds.interrupt()
    until(lambda: agent.status()["run"]["kind"] == "terminate", interval=0.2)
    report = agent.status()["run"]
    assert report["run"] == run and report["seconds_left"] <= 120


def test_advice_that_was_overruled_stays_so_after_a_restart(start, imds, work, polled):
    work.finish()
    agent = start("rebalance = true")
    imds.items["events/recommendations/rebalance"] = {"noticeTime": iso(0)}
    agent.wait_for_state("drained")
    agent.cli("undrain", check=True)
    agent.restart()
    polled(imds, "rebalance")
    assert work.history() == ["stop", "undone"]
    imds.items["events/recommendations/rebalance"] = {"noticeTime": iso(60)}
    work.wait_for("stop", "undone", "stop")


@pytest.mark.parametrize(("action", "kind"), [("terminate", "terminate"), ("stop", "stop")])
def test_a_spot_notice_gives_its_kind_and_deadline_and_is_never_withdrawn(start, imds, work, polled, action, kind):
    agent = start()
    imds.interrupt(action)
    work.wait_for(kind)
    assert 30 < work.seconds_left() <= 120
    del imds.items["spot/instance-action"]
    polled(imds, "spot")
    assert agent.status()["run"]["state"] == "draining"


def test_a_machine_that_wakes_from_hibernation_rejoins(start, imds, work):
    work.finish()
    agent = start('rejoin_after = "1s"')
    imds.interrupt("hibernate", seconds=0)
    agent.wait_for_state("drained")
    del imds.items["spot/instance-action"]
    work.wait_for("stop", "undone")


def test_a_long_wait_does_not_keep_an_essential_step_from_a_spot_notice(start, imds, receiver):
    """The essential step reserves most of the two minutes, so that the wait is ended early."""
    agent = start(
        steps=f"""
        [[step]]
        name = "wait"
        run = "sleep 600"
        [[step]]
        name = "deregister"
        essential = true
        timeout = "110s"
        http = {{ method = "DELETE", url = "{receiver.url}/hosts/web-1" }}
        """
    )
    imds.interrupt()
    report = agent.wait_for_state("timed_out")
    waited, deregistered = (step["state"] for step in report["steps"])
    assert waited != "done" and deregistered == "done"
    assert [request.method for request in receiver.requests] == ["DELETE"]


def test_maintenance_starts_when_the_drain_must_and_is_undone_when_cancelled(start, imds, work, condition):
    agent = start(top='timeout = "5m"')
    imds.schedule("instance-retirement", 3 * 86400)
    condition(agent, "aws maintenance", saying="stop at")
    assert not agent.status()["run"]

    event = imds.schedule("system-reboot", 200)
    work.wait_for("reboot")
    assert work.seconds_left() <= 200
    event["State"] = "canceled"
    work.wait_for("reboot", "undone")


def test_maintenance_that_is_put_off_is_undone(start, imds, work):
    start()
    event = imds.schedule("instance-stop", 200)
    work.wait_for("stop")
    event |= {"NotBefore": event_time(86400), "NotAfter": event_time(90000)}
    work.wait_for("stop", "undone")


def test_maintenance_that_lies_ahead_is_forgotten_with_its_table(start, imds, work, condition):
    agent = start(top='timeout = "1h"')
    imds.schedule("instance-stop", 7200)
    condition(agent, "aws maintenance", saying="stop at")
    # With steps that need this long, a remembered event would start its drain at once.
    agent.config.write_text(f'timeout = "1h"\n{work.step}')
    agent.process.signal(signal.SIGHUP)
    until(lambda: "aws maintenance" not in agent.status()["health"], interval=0.2)
    agent.config.write_text(f'timeout = "3h"\nmetrics = {{ file = "{agent.directory}/m.prom" }}\n{work.step}')
    agent.process.signal(signal.SIGHUP)
    until((agent.directory / "m.prom").exists)
    assert not agent.status()["run"]


def test_maintenance_from_before_this_boot_is_over(start, imds, condition):
    imds.schedule("system-reboot", 0)["NotBefore"] = "21 Jan 2019 09:00:43 GMT"
    agent = start()
    condition(agent, "aws maintenance", saying="no notice")
    assert not agent.status()["run"]


def test_a_broken_item_neither_hides_another_nor_withdraws_its_event_across_a_crash(start, imds, work, polled):
    agent = start()
    imds.schedule("instance-stop", 600)
    work.wait_for("stop")
    imds.inject(HANG, times=None, when=lambda request: "maintenance" in request.path)
    agent.kill9()
    agent.start()
    polled(imds, "spot")
    imds.interrupt()
    until(lambda: agent.status()["run"]["kind"] == "terminate", interval=0.2)
    assert "undone" not in work.history()


def test_an_expired_token_is_renewed(start, imds, work, condition):
    agent = start("gate = false")
    for part in ("auto scaling", "spot", "maintenance"):
        condition(agent, f"aws {part}")
    imds.tokens.clear()
    imds.interrupt()
    work.wait_for("terminate")
    assert "401 Unauthorized" not in agent.log()


def test_a_scale_in_to_a_warm_pool_is_a_stop_each_time_and_the_return_undoes_it(start, imds, group, work, polled):
    work.finish()
    agent = start()
    history = []
    for _ in range(2):
        polled(imds, "target-lifecycle-state")
        agent.stop()
        group.scale_in_to_warm_pool("Warmed:Running")
        agent.start()
        assert outcome(group.hooks["lameduck"]) == "CONTINUE"
        imds.items[TARGET_STATE] = "InService"
        history += ["stop", "undone"]
        work.wait_for(*history)


@pytest.mark.parametrize("is_down", [False, True])
def test_a_termination_out_of_the_warm_pool_gets_its_own_answer(start, imds, group, work, polled, is_down):
    work.finish()
    agent = start(steps=work.step + '[[step]]\nname = "last"\nwhen = ["terminate"]\nrun = "false"')
    polled(imds, "target-lifecycle-state")
    group.scale_in_to_warm_pool("Warmed:Running")
    assert outcome(group.hooks["lameduck"]) == "CONTINUE"
    if is_down:
        agent.stop()
    group.hooks = {"lameduck": Hook()}
    group.scale_in()
    if is_down:
        imds.inject(Reply(503), times=2, when=lambda request: "target-lifecycle-state" in request.path)
        agent.start()
    assert outcome(group.hooks["lameduck"]) == "ABANDON"
    agent.wait_for_state("failed")


def test_a_second_scale_in_is_answered_too(start, imds, group, work, polled):
    work.finish()
    agent = start()
    for _ in range(2):
        hook = group.hooks["lameduck"] = Hook()
        group.scale_in()
        assert outcome(hook) == "CONTINUE"
        imds.items[TARGET_STATE] = "InService"
        until(lambda: agent.status()["health"]["aws auto scaling"]["detail"] == "no notice")
        agent.cli("undrain", check=True)
        polled(imds, "target-lifecycle-state", 3)


def test_no_hook_is_answered_for_a_scale_in_that_is_over(start, imds, group, work, polled):
    agent = start()
    group.scale_in()
    work.wait_for("terminate")
    imds.items[TARGET_STATE] = "InService"
    polled(imds, "target-lifecycle-state", 3)
    work.finish()
    agent.wait_for_state("drained")
    agent.restart()
    polled(imds, "target-lifecycle-state", 5)
    assert group.calls("CompleteLifecycleAction") == []


def test_a_warm_pools_answer_is_not_given_to_a_termination_that_the_agent_has_not_heard_of(
    start, imds, group, work, polled, condition
):
    work.finish()
    agent = start()
    polled(imds, "target-lifecycle-state")
    group.inject(Reply(503), times=None)
    group.scale_in_to_warm_pool("Warmed:Running")
    agent.wait_for_state("drained")
    imds.inject(Reply(503), times=None, when=lambda request: "target-lifecycle-state" in request.path)
    group.hooks = {"lameduck": Hook()}
    group.scale_in()
    group.heal()
    condition(agent, "aws hook", saying="now holds a termination")
    assert group.hooks["lameduck"].result is None


def test_an_undrain_during_a_slow_lookup_stops_the_answer(start, group, work, condition):
    work.finish()
    agent = start()
    group.inject(Reply(503), times=None)
    group.scale_in()
    agent.wait_for_state("drained")
    describe, is_asked, may_answer = group.DescribeAutoScalingInstances, threading.Event(), threading.Event()

    def describe_slowly(fields):
        is_asked.set()
        may_answer.wait(20)
        return describe(fields)

    group.DescribeAutoScalingInstances = describe_slowly
    group.heal()
    assert is_asked.wait(20)
    agent.cli("undrain", check=True)
    may_answer.set()
    condition(agent, "aws hook", saying="nothing to answer")
    assert group.hooks["lameduck"].result is None

"""`aws_target_group` against a stand-in whose targets drain. tests/system/clouds/test_moto.py checks its signatures."""

import json

import pytest

from rig.http import Reply
from rig.last_step import WITNESS, drain_and_count, run, step, wait_for_detail, waits_with
from rig.process import free_port
from rig.wait import until
from standins.aws_api import TARGET_GROUP, LoadBalancing, Refusal
from standins.aws_imds import INSTANCE, PRIVATE_IP, Imds

NEIGHBOUR = ("i-0aaaaaaaaaaaaaaaa", 80)


@pytest.fixture
def balancer(cleanup):
    balancer = cleanup.enter_context(LoadBalancing(cleanup.enter_context(Imds())))
    balancer.targets = {NEIGHBOUR: "healthy", (INSTANCE, 80): "healthy"}
    return balancer


def config(balancer, **keys):
    keys = {"arn": TARGET_GROUP, "metadata_url": balancer.imds.url, "endpoint_url": balancer.url, **keys}
    table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    return step(f"aws_target_group = {{ {table} }}")


@pytest.mark.parametrize("name", [INSTANCE, PRIVATE_IP])
def test_it_finds_itself_waits_out_the_draining_and_undoes_only_its_own_change(start_agent, balancer, name):
    balancer.targets = {NEIGHBOUR: "healthy", (name, 80): "healthy", (name, 81): "unhealthy", (name, 82): "draining"}
    agent = start_agent(config(balancer))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, f"{name}:80 is draining in web")
    assert agent.status()["run"]["state"] == "draining"

    balancer.finish_draining()
    agent.wait_for_state("drained")
    assert balancer.targets == {NEIGHBOUR: "healthy"}
    agent.cli("undrain", check=True)
    agent.wait_for_state("restored")
    assert balancer.targets == {NEIGHBOUR: "healthy", (name, 80): "initial", (name, 81): "initial"}


def test_a_crash_does_not_lose_the_undo_or_a_quic_targets_id(start_agent, balancer):
    balancer.quic_server_id = "0x0123456789abcdef"
    agent = start_agent(config(balancer))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "is draining")
    agent.kill9()
    balancer.finish_draining()
    agent.start()
    agent.wait_for_state("drained")
    agent.cli("undrain", check=True)
    until(lambda: balancer.targets.get((INSTANCE, 80)) == "initial")


def test_a_named_port_leaves_the_others_and_transient_errors_are_retried(lameduck, balancer):
    balancer.targets[INSTANCE, 81] = "healthy"
    balancer.inject(Reply(503))
    balancer.inject(Refusal("Throttling", "Rate exceeded").reply)
    process = lameduck.spawn("run", "-c", lameduck.config(config(balancer, target=INSTANCE, port=81)))
    until(lambda: balancer.targets[INSTANCE, 81] == "draining")
    balancer.finish_draining()
    assert process.wait() == 0
    assert balancer.targets == {NEIGHBOUR: "healthy", (INSTANCE, 80): "healthy"}


def test_a_target_that_has_left_already_is_said_to_have(lameduck, balancer):
    del balancer.targets[INSTANCE, 80]
    assert run(lameduck, config(balancer, target=INSTANCE)) == ("done", f"{INSTANCE} was not registered with web")


def test_a_dry_run_changes_nothing(lameduck, balancer):
    lameduck.run("run", "--dry-run", "-c", lameduck.config(config(balancer)), check=True)
    assert not balancer.calls("DeregisterTargets")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "i-0123456789abcdef9"}, "check `target`"),
        ({"port": 8080}, "correct `port`"),
        ({"arn": TARGET_GROUP.replace("web", "wbe")}, "TargetGroupNotFound"),
        ({"profile": "nobody"}, "no AWS credentials"),
    ],
)
def test_a_mistake_fails_and_does_not_look_like_an_empty_group(lameduck, balancer, keys, message):
    state, detail = run(lameduck, config(balancer, **keys))
    assert state == "failed" and message in detail


def test_a_refusal_names_the_address_and_the_permission(lameduck, balancer):
    balancer.denied = {"DeregisterTargets"}
    state, detail = run(lameduck, config(balancer))
    assert state == "failed" and balancer.url in detail and "allow elasticloadbalancing:DeregisterTargets" in detail
    assert len(balancer.calls("DeregisterTargets")) == 1


def test_undo_does_not_register_what_the_step_failed_to_deregister(start_agent, balancer):
    balancer.denied = {"DeregisterTargets"}
    agent = start_agent(config(balancer))
    assert agent.cli("drain").returncode == 1
    del balancer.targets[INSTANCE, 80]
    agent.cli("undrain", check=True)
    assert balancer.targets == {NEIGHBOUR: "healthy"}


def test_an_address_is_found_in_any_spelling(lameduck, balancer):
    balancer.targets["2001:db8::a", 80] = "healthy"
    waits_with(lameduck, config(balancer, target="2001:DB8:0:0:0:0:0:A"), "2001:db8::a:80 is draining")


def test_an_unreachable_api_is_named(lameduck, balancer):
    url = f"http://127.0.0.1:{free_port()}"
    waits_with(lameduck, config(balancer, endpoint_url=url), f"cannot reach {url}")


@pytest.mark.parametrize(
    ("keys", "message"), [({"arn": "web"}, "must look like"), ({"target": "web-1"}, "instance id")]
)
def test_a_value_that_cannot_work_is_refused_by_check(lameduck, balancer, keys, message):
    done = lameduck.run("check", "-c", lameduck.config(config(balancer, **keys)))
    assert done.returncode == 2 and message in done.stderr


def test_a_target_that_was_registered_by_hand_is_deregistered_again(start_agent, balancer):
    agent = start_agent(config(balancer) + WITNESS)
    for count, port in [(1, 80), (2, 81)]:
        balancer.targets[INSTANCE, port] = "healthy"
        drain = agent.spawn("drain")
        until(lambda port=port: balancer.targets[INSTANCE, port] == "draining")
        balancer.finish_draining()
        assert (drain.wait(), drain_and_count(agent), len(balancer.calls("DeregisterTargets"))) == (0, count, count)
    agent.cli("undrain", check=True)
    assert balancer.targets == {NEIGHBOUR: "healthy", (INSTANCE, 80): "initial", (INSTANCE, 81): "initial"}


def test_a_port_that_an_earlier_attempt_found_does_not_vouch_for_another(start_agent, balancer):
    agent = start_agent(config(balancer, port=80) + '\ntimeout = "2s"')
    assert agent.cli("drain").returncode == 1
    agent.reconfigure(config(balancer, port=88))
    assert "correct `port`" in agent.cli("drain").stdout


def test_it_leaves_under_every_address_of_the_instance(start_agent, balancer):
    interfaces, mac = "network/interfaces/macs/", "0e:00:00:00:00:01/"
    balancer.imds.items |= {
        interfaces: mac,
        f"{interfaces}{mac}local-ipv4s": f"{PRIVATE_IP}\n10.0.1.8",
        f"{interfaces}{mac}ipv6s": "2001:db8:0:0:0:0:0:a",
    }
    balancer.targets = {NEIGHBOUR: "healthy"} | {(it, 80): "healthy" for it in (PRIVATE_IP, "10.0.1.8", "2001:db8::a")}
    agent = start_agent(config(balancer))
    agent.cli("drain", "--no-wait", check=True)
    wait_for_detail(agent, "is draining")
    balancer.finish_draining()
    agent.wait_for_state("drained")
    assert balancer.targets == {NEIGHBOUR: "healthy"}


def test_one_stale_list_is_not_taken_for_an_empty_group(start_agent, balancer):
    result = "<DescribeTargetHealthResult><TargetHealthDescriptions/></DescribeTargetHealthResult>"
    balancer.inject(Reply(200, f"<DescribeTargetHealthResponse>{result}</DescribeTargetHealthResponse>"))
    start_agent(config(balancer)).cli("drain", "--no-wait", check=True)
    until(lambda: balancer.targets[INSTANCE, 80] == "draining")


def test_the_undo_goes_to_the_group_that_was_left_even_after_a_correction(start_agent, balancer):
    agent = start_agent(config(balancer) + 'timeout = "2s"\n')
    assert agent.cli("drain").returncode != 0
    balancer.finish_draining()
    agent.reconfigure(config(balancer, arn=TARGET_GROUP.replace("/web/", "/other/")))
    agent.cli("undrain", check=True)
    assert balancer.targets[INSTANCE, 80] == "initial"


def test_a_corrected_arn_registers_nothing_during_a_drain_and_outlives_the_old_group(start_agent, balancer):
    agent = start_agent(config(balancer) + 'timeout = "2s"\n')
    assert agent.cli("drain").returncode != 0
    balancer.finish_draining()
    balancer.arn = TARGET_GROUP.replace("/web/", "/new/")
    balancer.targets[INSTANCE, 80] = "healthy"
    agent.reconfigure(config(balancer, arn=balancer.arn))
    drain = agent.spawn("drain")
    until(lambda: balancer.targets[INSTANCE, 80] == "draining")
    balancer.finish_draining()
    assert (drain.wait(), balancer.calls("RegisterTargets")) == (0, [])
    agent.cli("undrain", check=True)
    assert balancer.targets[INSTANCE, 80] == "initial"

"""`gate gcp`, with a real agent behind stand-ins for Compute Engine and its metadata server."""

import json
import signal
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest

from rig.http import HANG, Reply, Server
from rig.wait import until
from standins.gcp import NAME
from standins.gcp_compute import PROJECT, TOKEN, ZONE, Compute, problem


@pytest.fixture
def compute(cleanup, gce, lameduck):
    compute = cleanup.enter_context(Compute(gce))
    lameduck.env |= {
        "GCE_METADATA_HOST": f"127.0.0.1:{gce.port}",
        "GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN,
        "LAMEDUCK_ENDPOINT_URL": compute.url,
        "LAMEDUCK_PACE": "50ms",
    }
    return compute


@pytest.fixture
def gate(lameduck, compute):
    def run(*args, instance=NAME, project=PROJECT):
        place = ["--instance", instance, "--zone", ZONE, "--project", project]
        # An agent that has used up its writes is silent for a minute.
        done = lameduck.run("gate", "gcp", *place, *args, timeout=180)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.fixture
def start(start_agent, gce, work, condition):
    def start(part="gcp requests", saying="watching"):
        agent = start_agent(f'[gcp]\nmetadata_url = "{gce.url}"\ninterval = "100ms"\n{work.step}')
        condition(agent, part, saying=saying)
        return agent

    return start


def test_a_probe_a_drain_and_a_cancel_leave_the_other_metadata_as_it_was(start, gate, compute, gce, work):
    before = dict(compute.items)
    work.finish()
    start()
    assert gate("--probe")[0] == 0
    assert work.history() == []

    compute.inject(problem(412, "Supplied fingerprint does not match"), when=lambda request: request.method == "POST")
    compute.inject(problem(403, "Rate Limit Exceeded", "rateLimitExceeded"))
    assert gate("--then", "hold")[0] == 0
    assert work.history() == ["terminate"]
    assert gate("--cancel")[0] == 0
    assert work.history() == ["terminate", "undone"]
    assert compute.items == before and gce.throttled == 0


def test_a_failed_drain_keeps_the_machine_and_names_the_step(start, gate, work):
    work.finish(1)
    start()
    code, text = gate()
    assert code == 1 and "work" in text


def test_a_second_gate_waits_out_the_stop_and_a_stopped_instance_passes_until_it_starts_again(
    start, gate, compute, work, lameduck
):
    work.finish()
    agent = start()
    first = lameduck.spawn("gate", "gcp", "--instance", NAME, "--zone", ZONE, "--project", PROJECT)
    agent.process.wait_for_log('"do":"poweroff"')
    first.kill9()
    agent.stop()
    for status in ("RUNNING", "STOPPING"):
        compute.power = lambda status=status: status
        code, text = gate("--ack-timeout", "1s", "--if-silent", "proceed", "--timeout", "4s")
        assert code == 3 and "stop its services" in text and "LAMEDUCK_" not in text

    compute.power = lambda: "TERMINATED"
    code, text = gate()
    assert code == 0 and "drained and off" in text and "will try again" not in text
    compute.started = datetime.now(UTC) + timedelta(seconds=5)
    assert gate()[0] == 3


def test_only_a_missing_instance_is_gone(gate, compute):
    code, text = gate(instance="web-2")
    assert code == 0 and ZONE in text and PROJECT in text
    assert gate("--seen-in", f"zone {ZONE}, project {PROJECT}", instance="web-2")[0] == 0
    assert gate("--seen-in", f"zone europe-west1-c, project {PROJECT}", instance="web-2")[0] == 3
    assert gate(project="shpo")[0] == 3
    assert gate(instance=f"projects/{PROJECT}/zones/{ZONE}/instances/{NAME}")[0] == 2
    compute.inject(Reply(404, f"<html>/instances/{NAME} was not found</html>"), times=None)
    assert gate()[0] == 3


def test_an_instance_with_another_id_is_gone_and_is_asked_nothing(gate, compute):
    code, text = gate("--server-id", "111")
    assert code == 0 and "instance id 111" in text
    assert gate("--server-id", "111", "--probe")[0] == 3
    assert {request.method for request in compute.requests} == {"GET"}


def test_its_own_id_or_one_that_is_no_number_never_makes_an_instance_gone(gate, compute):
    compute.power = lambda: "TERMINATED"
    for server_id in (compute.id, NAME, f"projects/{PROJECT}/zones/{ZONE}/instances/{NAME}"):
        code, text = gate("--server-id", server_id)
        assert code == 3 and "off, not drained" in text


def test_an_instance_that_is_replaced_during_the_wait_is_gone(gate, compute):
    def replace_once_asked():
        if "lameduck-request" in compute.items:
            compute.id = "222"
        return "RUNNING"

    compute.power = replace_once_asked
    code, text = gate("--server-id", compute.id)
    assert code == 0 and "no such machine" in text


def test_without_guest_attributes_nothing_drains_and_the_gate_says_why(start, gate, gce, work):
    gce.guest_attributes_enabled = False
    start("gcp reports", "off until")
    code, text = gate("--ack-timeout", "1s")
    assert code == 3 and "enable-guest-attributes" in text
    assert work.history() == []


def test_a_permission_that_only_the_operation_misses_is_named(gate, compute):
    compute.failure = {"code": "SERVICE_ACCOUNT_ACCESS_DENIED", "message": "Ask for iam.serviceAccountUser"}
    code, text = gate()
    assert code == 3 and "iam.serviceAccountUser" in text


def test_a_refused_token_is_not_shown(gate, lameduck):
    lameduck.env["GOOGLE_OAUTH_ACCESS_TOKEN"] = "ya29.wrong"
    code, text = gate()
    assert code == 3 and "401" in text and "ya29" not in text


def test_the_machines_own_account_is_used_unless_a_key_is_named(gate, gce, lameduck):
    del lameduck.env["GOOGLE_OAUTH_ACCESS_TOKEN"]
    gce.set("service-accounts/default/token", {"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"})
    assert gate(instance="web-2")[0] == 0
    lameduck.env["GOOGLE_APPLICATION_CREDENTIALS"] = "missing.json"
    code, text = gate(instance="web-2")
    assert code == 3 and "missing.json" in text


def test_a_federated_identity_is_exchanged_for_a_token(gate, lameduck, cleanup):
    issued = {"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"}
    exchange = cleanup.enter_context(Server(lambda _: Reply.json(issued)))
    account = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/ci/providers/ci",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": exchange.url,
        "credential_source": {"file": str(lameduck.write("jwt", "a.b.c"))},
    }
    lameduck.env |= {"GOOGLE_OAUTH_ACCESS_TOKEN": "", "GOOGLE_CREDENTIALS": json.dumps(account)}
    assert gate(instance="web-2")[0] == 0
    assert parse_qs(exchange.requests[0].body.decode())["subject_token"] == ["a.b.c"]


def test_ctrl_c_takes_back_a_request_whose_operation_is_still_running(lameduck, compute):
    handle, held = compute.handle, []

    def hold_the_first_change(request):
        is_first_change = request.method == "POST" and not held
        if is_first_change:
            held.append(request)
        elif "/operations/" in request.path and gate_is_interrupted.is_set() and len(held) == 1:
            held.append(handle(held[0]))
        elif "/operations/" not in request.path or len(held) > 1:
            return handle(request)
        return Reply.json({"name": "op", "status": "DONE" if len(held) > 1 else "RUNNING"})

    compute.handle, gate_is_interrupted = hold_the_first_change, threading.Event()
    gate = lameduck.spawn("gate", "gcp", "--instance", NAME, "--zone", ZONE, "--project", PROJECT, "--pace", "500ms")
    compute.wait_for_request(lambda request: "/operations/" in request.path)
    gate.signal(signal.SIGINT)
    compute.inject(problem(503, "busy"), when=lambda request: "/operations/" in request.path)
    gate_is_interrupted.set()
    assert gate.wait() == 3
    assert len(held) == 2 and "lameduck-request" not in compute.items


def test_a_report_from_an_earlier_start_does_not_pass_a_machine_that_is_seen_running(
    start, gate, compute, work, lameduck
):
    work.finish()
    agent = start()
    assert gate("--then", "hold")[0] == 0
    agent.kill9()
    compute.started = datetime.now(UTC) + timedelta(seconds=2)
    waiting = lameduck.spawn("gate", "gcp", "--instance", NAME, "--zone", ZONE, "--project", PROJECT)
    for power in ("STOPPING", "TERMINATED"):
        compute.requests.clear()
        until(lambda: sum("getGuestAttributes" in request.path for request in compute.requests) >= 3)
        compute.power = lambda power=power: power
    assert waiting.wait() == 3


def test_a_start_that_the_gate_did_not_see_voids_its_own_drained(start, compute, work, lameduck):
    work.finish()
    agent = start()
    waiting = lameduck.spawn("gate", "gcp", "--instance", NAME, "--zone", ZONE, "--project", PROJECT)
    agent.process.wait_for_log('"do":"poweroff"')
    agent.kill9()
    compute.started = datetime.now(UTC)
    compute.power = lambda: "TERMINATED"
    assert waiting.wait() == 3


def test_nor_does_a_gate_that_holds_pass_on_a_report_from_before_a_start(start, compute, work, lameduck, gce):
    agent = start()
    place = ["--instance", NAME, "--zone", ZONE, "--project", PROJECT]
    waiting = lameduck.spawn("gate", "gcp", *place, "--then", "hold", "--timeout", "15s")
    waiting.wait_for_log("draining")
    compute.power = lambda: "STAGING"
    work.finish()
    until(lambda: '"drained"' in str(gce.guest_attributes))
    agent.kill9()
    compute.started = datetime.now(UTC)
    compute.requests.clear()
    until(lambda: sum(request.path.endswith(NAME) for request in compute.requests) >= 2)
    compute.power = lambda: "RUNNING"
    assert waiting.wait() != 0


def test_an_instance_that_has_been_renamed_is_not_gone(gate, compute):
    code, text = gate("--server-id", compute.id, instance="old-name")
    assert code == 3 and f"is now named {NAME}" in text


def test_a_gate_that_is_interrupted_in_its_post_says_that_the_drain_may_start(compute, lameduck):
    handle, posted = compute.handle, threading.Event()

    def hang_on_a_post(request):
        if request.method != "POST":
            return handle(request)
        posted.set()
        return HANG

    compute.handle = hang_on_a_post
    process = lameduck.spawn("gate", "gcp", "--instance", NAME, "--zone", ZONE, "--project", PROJECT)
    assert posted.wait(20)
    process.signal(signal.SIGINT)
    assert process.wait() != 0
    assert "may still start a drain" in process.log()

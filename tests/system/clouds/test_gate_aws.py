"""`gate aws`, with a real agent behind stand-ins for EC2 and its metadata service."""

import json
import signal

import pytest

from rig.http import Reply
from rig.wait import until
from standins.aws_api import Refusal, form
from standins.aws_ec2 import ACCOUNT, Ec2, Sts
from standins.aws_imds import INSTANCE, REGION, iso

REQUEST = "lameduck.request"


@pytest.fixture
def ec2(cleanup, imds, lameduck):
    """The operator has the machine's credentials, which are the ones that the stand-in takes."""
    ec2 = cleanup.enter_context(Ec2(imds))
    lameduck.env |= {
        "AWS_ENDPOINT_URL_EC2": ec2.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": imds.url,
        "AWS_REGION": REGION,
        "LAMEDUCK_INSTANCE": INSTANCE,
        "LAMEDUCK_PACE": "100ms",
    }
    return ec2


@pytest.fixture
def start(start_agent, imds, ec2, work, tmp_path, condition):
    console = tmp_path / "console"
    console.touch()
    ec2.console = console.read_text

    def start(keys="", saying="watching"):
        addresses = f'metadata_url = "{imds.url}"\nendpoint_url = "{ec2.url}"\nconsole = "{console}"'
        agent = start_agent(f'[aws]\n{addresses}\ninterval = "100ms"\n{keys}\n{work.step}')
        if saying:
            condition(agent, "aws requests", saying=saying)
        return agent

    return start


@pytest.mark.parametrize(("keys", "reports"), [("", "console"), ("report_tag = true", "tag")])
def test_a_probe_a_drain_and_a_cancel(start, ec2, work, lameduck, keys, reports):
    start(keys)
    lameduck.env["LAMEDUCK_REPORTS"] = reports
    lameduck.run("gate", "aws", "--probe", check=True)
    assert work.history() == []

    gate = lameduck.spawn("gate", "aws", "--then", "hold")
    work.wait_for("terminate")
    ec2.inject(Reply(503), times=2)
    assert gate.running
    work.finish()
    assert gate.wait() == 0
    assert REQUEST not in ec2.tags

    lameduck.run("gate", "aws", "--cancel", check=True)
    assert work.history() == ["terminate", "undone"]
    assert bool(ec2.console()) == (reports == "console")


def test_a_failed_drain_keeps_the_machine_and_names_the_step(start, work, lameduck):
    work.finish(1)
    start()
    done = lameduck.run("gate", "aws")
    assert done.returncode == 1 and "work" in done.stdout + done.stderr


@pytest.mark.parametrize("reports", ["console", "tag"])
def test_a_stopped_instance_passes_only_if_it_drained_since_it_last_started(start, ec2, work, lameduck, reports):
    work.finish()
    agent = start(f"report_tag = {json.dumps(reports == 'tag')}")
    lameduck.env["LAMEDUCK_REPORTS"] = reports
    lameduck.run("gate", "aws", "--then", "hold", check=True)
    agent.stop()
    ec2.power = lambda: "stopped"
    assert lameduck.run("gate", "aws").returncode == 0

    before = ec2.console()
    ec2.console, ec2.launch_time = lambda: before + "[    0.000000] Linux version 6.1.0\n", iso(5)
    assert lameduck.run("gate", "aws").returncode == 3


def test_an_instance_that_ec2_has_just_listed_is_not_gone_for_one_not_found(start, ec2, work, lameduck):
    start()
    gate = lameduck.spawn("gate", "aws", "--then", "hold", "--json")
    work.wait_for("terminate")
    not_found = Refusal("InvalidInstanceID.NotFound", "does not exist").reply
    ec2.inject(not_found, when=lambda request: form(request)["Action"] == "DescribeInstances")
    gate.wait_for_log("does not find the instance")
    work.finish()
    assert gate.wait() == 0 and json.loads(gate.stdout())["verdict"] == "drained"


def test_only_ec2s_own_word_means_that_an_instance_is_gone(ec2, lameduck):
    done = lameduck.run("gate", "aws", "--instance", "i-0aaaaaaaaaaaaaaaa")
    assert done.returncode == 0 and REGION in done.stdout + done.stderr
    ec2.power = lambda: "terminated"
    assert lameduck.run("gate", "aws").returncode == 0
    for reply in (Reply(404, "<html>Not found</html>"), Reply(200, "<html>Welcome</html>")):
        ec2.heal()
        ec2.inject(reply, times=None)
        assert lameduck.run("gate", "aws").returncode == 3


def test_not_found_passes_only_in_the_account_where_the_instance_was_seen(ec2, imds, lameduck, cleanup, tmp_path):
    sts = cleanup.enter_context(Sts(imds))
    lameduck.env["AWS_ENDPOINT_URL_STS"] = sts.url
    lameduck.run("gate", "aws", "--status", "--save-place", tmp_path / "place", check=True)
    place = (tmp_path / "place").read_text()
    assert place == f"region {REGION}, account {ACCOUNT}"

    lameduck.env |= {"LAMEDUCK_SEEN_IN": place, "LAMEDUCK_INSTANCE": "i-0aaaaaaaaaaaaaaaa"}
    assert lameduck.run("gate", "aws").returncode == 0
    sts.account = "999999999999"
    done = lameduck.run("gate", "aws")
    assert done.returncode == 3 and sts.account in done.stderr and ACCOUNT in done.stderr
    sts.inject(Reply(403), times=None)
    assert lameduck.run("gate", "aws").returncode == 3


@pytest.mark.parametrize("may_note", [True, False])
def test_a_second_gate_waits_out_the_stop(start, ec2, work, lameduck, may_note):
    ec2.writable_tags = None if may_note else {REQUEST}
    work.finish()
    agent = start()
    first = lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    first.kill9()
    agent.stop()
    if may_note:
        # The shutdown's own lines have pushed the answers out.
        ec2.console = str
        del ec2.tags[REQUEST]

    second = lameduck.spawn("gate", "aws", "--ack-timeout", "0.1s", "--if-silent", "proceed")
    reads = len(ec2.calls("DescribeInstances"))
    until(lambda: len(ec2.calls("DescribeInstances")) > reads + 10 or not second.running, what="the gate to wait")
    assert second.running
    ec2.power = lambda: "stopped"
    assert second.wait() == 0 and "drained and off" in second.stdout()


def test_a_note_does_not_outrank_a_later_drain_of_a_lesser_kind(start, ec2, work, lameduck):
    work.finish()
    agent = start()
    first = lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    first.kill9()
    del ec2.tags[REQUEST]
    until(lambda: agent.cli("undrain").returncode == 0)
    agent.cli("drain", "--kind", "stop", check=True)
    until(lambda: '"state":"drained","kind":"stop"' in ec2.console().splitlines()[-1])
    agent.kill9()
    ec2.power = lambda: "stopped"
    assert '"drained"' in ec2.tags["lameduck.note"] and lameduck.run("gate", "aws").returncode == 3


def test_another_gates_request_is_not_removed(ec2, lameduck):
    gate = lameduck.spawn("gate", "aws")
    until(lambda: ec2.calls("GetConsoleOutput"))
    ec2.tags[REQUEST] = "another"
    gate.signal(2)
    assert gate.wait() != 0
    assert ec2.calls("DeleteTags") and ec2.tags[REQUEST] == "another"


def test_without_tags_in_the_metadata_the_console_is_left_alone_and_the_gate_says_why(start, imds, ec2, lameduck):
    imds.inject(Reply(404), times=None, when=lambda request: "/tags/" in request.path)
    start(saying="off until")
    done = lameduck.run("gate", "aws", "--ack-timeout", "1s")
    assert done.returncode == 3 and "not allowed in its metadata" in done.stdout + done.stderr
    assert ec2.console() == ""


def test_a_machine_can_refuse_all_gates(start, imds, polled):
    start("gate = false", saying="")
    polled(imds, "spot")
    assert not any("/tags/" in request.path for request in imds.requests)


def test_what_cannot_work_says_what_would(ec2, lameduck):
    def said(*args, env=None):
        done = lameduck.run("gate", "aws", *args, env=env)
        return done.returncode, done.stdout + done.stderr

    code, text = said("--instance", "web-1")
    assert code == 2 and "not an instance id" in text
    code, text = said(env={"AWS_REGION": ""})
    assert code == 2 and "--region" in text
    ec2.nitro = False
    code, text = said()
    assert code == 3 and "--reports tag" in text
    ec2.denied = {"CreateTags"}
    code, text = said()
    assert code == 3 and "allow ec2:CreateTags" in text


def test_a_real_guest_drains_and_powers_off(guest, imds, ec2, lameduck):
    ec2.console, ec2.power = guest.console, lambda: "running" if guest.running else "stopped"
    guest.install_lameduck(f"""
        [aws]
        metadata_url = "http://{guest.forward(imds.port)}"
        endpoint_url = "http://{guest.forward(ec2.port)}"
        [[step]]
        name = "mark"
        run = "echo $LAMEDUCK_TRIGGER $LAMEDUCK_KIND >/dev/ttyS1"
    """)
    lameduck.run("gate", "aws", check=True, timeout=240)
    assert not guest.running
    guest.evidence.wait_for("gate")
    assert guest.evidence.texts() == ["gate terminate"]


def test_a_tag_from_an_earlier_start_does_not_pass_a_machine_that_is_seen_stopping(start, ec2, work, lameduck):
    work.finish()
    agent = start("report_tag = true")
    lameduck.run("gate", "aws", "--reports", "tag", "--then", "hold", check=True)
    agent.kill9()
    ec2.launch_time, ec2.power, reads = iso(5), lambda: "stopping", len(ec2.calls("DescribeInstances"))
    gate = lameduck.spawn("gate", "aws", "--reports", "tag")
    until(lambda: len(ec2.calls("DescribeInstances")) > reads + 6)
    ec2.power = lambda: "stopped"
    assert gate.wait() == 3


def ask_to_power_off(start, work, lameduck, keys=""):
    """Returns a gate that has its `drained`, and whose agent has gone since."""
    work.finish()
    agent, gate = start(keys), lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    agent.kill9()
    return gate


@pytest.mark.parametrize("is_read_while_on", [True, False])
def test_a_quiet_boot_voids_the_pass_for_later_gates_too(start, ec2, work, lameduck, is_read_while_on):
    gate = ask_to_power_off(start, work, lameduck)
    if not is_read_while_on:
        gate.signal(signal.SIGINT)
        gate.wait()
    before = ec2.console()
    ec2.console = lambda: before + "[ 4.1] cloud-init[150]: Cloud-init v. 22.2.2 running 'init' at Thu\n"
    if is_read_while_on:
        until(lambda: "lameduck.note" not in ec2.tags)
    ec2.power = lambda: "stopped"
    assert (gate if is_read_while_on else lameduck.spawn("gate", "aws")).wait() == 3
    assert "lameduck.note" not in ec2.tags


def test_a_new_start_voids_the_pass_of_a_gate_whose_clock_is_ahead(start, ec2, work, lameduck):
    lameduck.env["LAMEDUCK_REPORTS"] = "tag"
    gate = ask_to_power_off(start, work, lameduck, "report_tag = true")
    ec2.tags["lameduck.written"], ec2.launch_time = iso(-32), iso(-30)
    until(lambda: "poweroff" not in ec2.tags[REQUEST])
    ec2.power = lambda: "stopped"
    assert gate.wait() == 3


def test_a_login_prompt_does_not_hide_that_the_agent_is_idle_after_a_boot(start, ec2, work, lameduck, tmp_path):
    gate = ask_to_power_off(start, work, lameduck)
    gate.signal(signal.SIGINT)
    gate.wait()
    with (console := tmp_path / "console").open("a") as file:
        file.write("[    0.000000] Linux version 6.1.0\n")
    agent = start()
    until(lambda: '"idle"' in console.read_text().split("Linux version")[1])
    agent.kill9()
    ec2.console, ec2.power = lambda: console.read_text() + "\nweb-1 login: ", lambda: "stopped"
    assert lameduck.run("gate", "aws").returncode == 3


@pytest.mark.parametrize("is_same_gate", [False, True])
def test_a_login_prompt_does_not_hide_that_the_last_drain_was_a_lesser_one(
    start, ec2, work, lameduck, tmp_path, is_same_gate
):
    work.finish()
    agent = start('[[step]]\nname = "last"\nwhen = ["terminate"]\nrun = "true"\nundo = "true"')
    first = lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    first.signal(signal.SIGSTOP if is_same_gate else signal.SIGINT)
    until(lambda: agent.cli("undrain").returncode == 0)
    agent.cli("drain", "--kind", "stop", check=True)
    until(lambda: '"state":"drained","kind":"stop"' in ec2.console())
    lameduck.run("gate", "aws", "--probe", check=True)
    agent.kill9()
    ec2.console, ec2.power = lambda: (tmp_path / "console").read_text() + "\nweb-1 login: ", lambda: "stopped"
    if is_same_gate:
        first.signal(signal.SIGCONT)
    assert (first if is_same_gate else lameduck.spawn("gate", "aws")).wait() == 3


def test_a_boot_voids_the_gates_own_drained_though_a_prompt_hides_the_answers_since(
    start, ec2, work, lameduck, tmp_path
):
    work.finish()
    console = tmp_path / "console"
    agent, gate = start(), lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    ec2.inject(Reply(503), times=None)
    agent.kill9()
    with console.open("a") as file:
        file.write("[    0.000000] Linux version 6.1.0\n")
    start().cli("drain", "--kind", "stop", check=True)
    ec2.console, ec2.power = lambda: console.read_text() + "\nweb-1 login: ", lambda: "stopped"
    ec2.heal()
    assert gate.wait() == 3


def test_the_console_is_read_once_more_when_the_instance_has_stopped(start, ec2, work, lameduck):
    work.finish()
    agent, gate = start(), lameduck.spawn("gate", "aws", "--pace", "1s")
    agent.process.wait_for_log('"do":"poweroff"')
    reads = len(ec2.calls("GetConsoleOutput"))
    until(lambda: len(ec2.calls("GetConsoleOutput")) > reads)
    until(lambda: agent.cli("undrain").returncode == 0)
    until(lambda: '"restored"' in ec2.console())
    ec2.power = lambda: "stopped"
    assert gate.wait() == 1


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_probes_reply_in_the_tag_does_not_hide_an_undrain(start_agent, imds, ec2, work, lameduck, is_undone):
    work.finish()
    table = f'[aws]\nmetadata_url = "{imds.url}"\nendpoint_url = "{ec2.url}"\ninterval = "100ms"\nreport_tag = true\n'
    agent = start_agent(table + work.step + '\n[[step]]\nname = "extra"\nrun = "true"\n')
    gate = lameduck.spawn("gate", "aws", "--reports", "tag", "--skip-step", "extra")
    agent.process.wait_for_log('"do":"poweroff"')
    gate.signal(signal.SIGSTOP)
    if is_undone:
        until(lambda: agent.cli("undrain").returncode == 0)
    lameduck.run("gate", "aws", "--reports", "tag", "--probe", check=True)
    agent.kill9()
    ec2.power = lambda: "stopped"
    gate.signal(signal.SIGCONT)
    assert gate.wait() == (3 if is_undone else 0)


def test_a_lesser_drain_before_a_prompt_voids_what_a_second_gate_has_read(start, ec2, work, lameduck, tmp_path):
    work.finish()
    agent, first = start(), lameduck.spawn("gate", "aws")
    agent.process.wait_for_log('"do":"poweroff"')
    first.signal(signal.SIGINT)
    first.wait()
    agent.process.signal(signal.SIGSTOP)
    reads, second = len(ec2.calls("GetConsoleOutput")), lameduck.spawn("gate", "aws")
    until(lambda: len(ec2.calls("GetConsoleOutput")) > reads + 1)
    ec2.inject(Reply(503), times=None)
    asked = agent.process.log().count("a gate asks")
    agent.process.signal(signal.SIGCONT)
    until(lambda: agent.process.log().count("a gate asks") > asked)
    until(lambda: agent.cli("undrain").returncode == 0)
    agent.cli("drain", "--kind", "stop", check=True)
    until(lambda: '"state":"drained","kind":"stop"' in ec2.console())
    ec2.console, ec2.power = lambda: (tmp_path / "console").read_text() + "\nweb-1 login: ", lambda: "stopped"
    ec2.heal()
    assert second.wait() == 3

"""`lameduck roll terraform`. Each server, disk and drain leaves its own marks, by which the order is judged."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from rig import binary
from rig.paths import PROJECT
from rig.process import Process, free_port
from rig.wait import until

OLD, NEW = ([f"{image}-{index}" for index in range(3)] for image in ("v1", "v2"))
MARK = 'cd ${self.input.site}; echo \\"$(date +%s.%N) WHAT ${self.input.name}\\" >>marks'
SERVERS = f"""
variable "image" {{ default = "v1" }}
variable "size" {{ default = 3 }}

resource "terraform_data" "server" {{
  count            = var.size
  triggers_replace = TRIGGER
  input            = {{ name = "${{var.image}}-${{count.index}}", site = abspath(path.root) }}
  provisioner "local-exec" {{ command = "{MARK.replace("WHAT", "created")}" }}
  lifecycle {{
    ignore_changes = [input]
    LIFECYCLE
  }}
}}
resource "terraform_data" "image" {{ input = var.image }}
resource "terraform_data" "attachment" {{
  count            = var.size
  triggers_replace = terraform_data.server[count.index].id
}}
resource "terraform_data" "dns" {{ input = terraform_data.server[*].output.name }}
"""
PROVIDER_GATE = """
resource "lameduck_gate" "node" {
  count         = var.size
  server_id     = terraform_data.server[count.index].id
  name          = terraform_data.server[count.index].output.name
  mailbox       = "etcd"
  ready_command = ["test", "!", "-e", "sick-${terraform_data.server[count.index].output.name}"]
  ready_timeout = "20s"
  depends_on    = [terraform_data.attachment]
  lifecycle {
    LIFECYCLE
  }
}
"""
MODULE_GATE = f"""
module "gate" {{
  source      = "{PROJECT}/packaging/terraform/gate"
  count       = var.size
  target      = "etcd"
  server_id   = terraform_data.server[count.index].id
  name        = terraform_data.server[count.index].output.name
  group       = "GROUP"
  environment = {{ LAMEDUCK_ADDRESS = "ADDRESS" }}
  depends_on  = [terraform_data.attachment]
}}
"""
CREATE_FIRST = "create_before_destroy = true"


def deploy(site, lifecycle=CREATE_FIRST, gate=PROVIDER_GATE, trigger="var.image", of_server="", in_module=False):
    servers = SERVERS.replace("LIFECYCLE", f"{lifecycle}\n{of_server}").replace("TRIGGER", trigger)
    gates = (
        gate.replace("LIFECYCLE", lifecycle)
        .replace('"GROUP"', f'"{site.group}"')
        .replace('"ADDRESS"', f'"{site.etcd.url}"')
    )
    site.start(*OLD, *NEW)
    if in_module:
        site.module("cluster", servers + gates)
        site.configure(
            'variable "image" { default = "v1" }\nmodule "cluster" {\nsource = "./cluster"\nimage = var.image\n}'
        )
    else:
        site.configure(servers + gates)
    site.apply()
    (site.directory / "marks").unlink()


def start_roll(site, *flags, arguments=("-var", "image=v2")):
    """The roll gets SIGHUP even if the tests run under `nohup`."""
    program = ["env", "--default-signal=HUP", binary.path()]
    argv = [*program, "roll", "terraform", "--program", site.tool, *flags, "--", "-no-color", *arguments]
    log = site.directory / f"roll-{len(list(site.directory.glob('roll-*')))}.log"
    return site.stack.enter_context(Process(argv, log, site.env, site.directory))


def roll(site, *flags, code=0, **options):
    process = start_roll(site, "--yes", *flags, **options)
    assert process.wait(240) == code, process.log()
    return process.log()


def story(surge, indexes=range(3)):
    def of(index):
        drain, create = [f"start v1-{index}", f"end v1-{index}"], [f"created v2-{index}"]
        return create + drain if surge else drain + create

    return [event for index in indexes for event in of(index)]


def assert_rolled(site):
    assert site.run("plan", "-detailed-exitcode", "-var", "image=v2", check=False).returncode == 0
    assert not [*site.directory.rglob("*override*"), *site.directory.rglob("lameduck-roll-*")]


def servers(site):
    names = (it["input"]["value"] for it in site.state("terraform_data") if it["input"])
    return sorted(it["name"] for it in names if isinstance(it, dict) and "name" in it)


@pytest.mark.parametrize(
    ("site", "surge", "lifecycle", "in_module"),
    [
        ("terraform", 1, CREATE_FIRST, False),
        ("tofu", 0, CREATE_FIRST, True),
        ("tofu", 1, "", False),
        ("terraform", 0, "", False),
    ],
    indirect=["site"],
)
def test_one_in_and_one_out_in_the_order_that_surge_asks_for_whatever_the_lifecycle(site, surge, lifecycle, in_module):
    deploy(site, lifecycle, in_module=in_module)
    log = roll(site, "--surge", str(surge))
    assert site.steps() == story(surge)
    assert "terraform_data.server[1] (v1-1): drained after" in log
    assert_rolled(site)


def test_the_modules_gate_rolls_without_surge_and_waits_for_the_ready_command(site):
    deploy(site, "", MODULE_GATE)
    assert "--surge 0" in roll(site, code=1) and site.steps() == []
    roll(site, "--surge", "0", "--ready-command", 'echo "$(date +%s.%N) ready" >>marks')
    assert site.steps() == [event for index in range(3) for event in ("ready", *story(0, [index]))] + ["ready"]
    assert_rolled(site)


def test_it_shows_the_order_and_changes_nothing_unless_approved(site, lameduck):
    deploy(site)
    argv = ["roll", "terraform", "--surge", "2", "--", f"-chdir={site.directory}", "-var=image=v2"]
    for answer, code in [("", 2), ("no\n", 1)]:
        done = lameduck.run(*argv, env=site.env, stdin=answer)
        assert done.returncode == code and "   2. terraform_data.server[2] (v1-2): create the new" in done.stdout
    assert site.steps() == []
    lameduck.run(*argv, env=site.env, stdin="yes\n", check=True, timeout=240)
    assert sorted(site.steps()[:2]) == ["created v2-0", "created v2-1"] and site.steps()[-3:] == story(1, [2])


@pytest.mark.parametrize("surge", [0, 1])
def test_it_stops_at_a_failure_and_resumes_there_though_the_trigger_has_been_applied(site, surge):
    deploy(site, trigger="null", of_server="replace_triggered_by = [terraform_data.image]")
    failing, sick = site.write("fail-v1-1", ""), site.write("sick-v2-2", "")
    log = roll(site, "--surge", str(surge), code=1)
    assert "stopped at terraform_data.server[1] (v1-1)" in log and "| 3 shards have no other home" in log
    assert "v1-1" in servers(site) and not any(name.endswith("-2") for name in site.steps())

    failing.unlink()
    roll(site, "--surge", str(surge), code=1)
    assert ("start v1-2" in site.steps()) == (surge == 0)
    sick.unlink()
    roll(site, "--surge", str(surge))
    assert [it for it in site.steps() if not it.startswith("start")] == [it for it in story(surge) if "start" not in it]
    assert servers(site) == NEW
    assert_rolled(site)


def test_after_ctrl_c_nothing_more_starts_and_the_step_shows_live(site):
    deploy(site)
    hold = site.write("hold-v1-0", "")
    rolling = start_roll(site, "--yes")
    rolling.wait_for_log("terraform_data.server[0] (v1-0): draining: hand-over")
    os.killpg(rolling.pid, signal.SIGINT)
    assert rolling.wait() == 3
    hold.unlink()
    site.agents["v1-0"].wait_for_state("drained")
    assert site.steps() == story(1, [0]) and servers(site) == [*OLD, "v2-0"]
    roll(site)
    assert site.steps() == story(1) and servers(site) == NEW


def test_machines_are_added_first_and_removed_last_one_at_a_time(site):
    deploy(site)
    site.start("v2-3")
    roll(site, arguments=["-var=image=v2", "-var=size=4"])
    assert site.steps() == ["created v2-3", *story(1)]
    (site.directory / "marks").unlink()
    roll(site, arguments=["-var=image=v2", "-var=size=2"])
    assert site.steps() == ["start v2-2", "end v2-2", "start v2-3", "end v2-3"]


def test_a_plan_that_fails_plan_check_starts_nothing(site):
    deploy(site)
    log = roll(site, code=1, arguments=["-replace=lameduck_gate.node[1]"])
    assert "does not pass plan-check" in log and site.steps() == []


def test_a_plain_plan_names_the_machines_and_a_plain_apply_shows_progress_on_the_terminal(site):
    deploy(site)
    for arguments in (["-var=image=v2"], ["-destroy"]):
        lines = map(json.loads, site.run("plan", "-json", *arguments).stdout.splitlines())
        warnings = sorted(it["diagnostic"]["summary"] for it in lines if it["type"] == "diagnostic")
        assert warnings == [f"Machine {name} will drain" for name in OLD]
    assert "will drain" not in site.run("plan").stdout

    site.write("fail-v1-1", "")
    on_terminal = ["script", "--quiet", "--command", f"{site.tool} destroy -auto-approve -no-color", "/dev/null"]
    with Process(on_terminal, site.directory / "terminal.log", site.env, site.directory) as destroy:
        destroy.wait(240)
    assert "lameduck: v1-0: drained after" in destroy.log()
    [find] = [line.split() for line in destroy.log().splitlines() if "terraform state list" in line]
    assert site.run(*find[1:]).stdout == "terraform_data.server[1]\n"


def test_without_surge_it_resumes_though_the_half_drained_machine_keeps_the_cluster_from_being_ready(site):
    deploy(site, "")
    failing, flags = site.write("fail-v1-0", ""), ["--surge", "0", "--ready-timeout", "5s", "--ready-command"]
    roll(site, *flags, "true", code=1)
    failing.unlink()
    assert "did not finish" in roll(site, "--finish-unready", *flags, "grep -q 'created v2-0' marks")
    assert_rolled(site)


SERVERS_DEPEND = '}\ndepends_on = [terraform_data.member]\nprovisioner "local-exec" {\ncommand = "true"'


@pytest.mark.parametrize(
    ("body", "of_server"),
    [
        ("for_each = { a = 0, b = 1, c = 2 }\ntriggers_replace = terraform_data.server[each.value].id", ""),
        ("count = 1\ntriggers_replace = var.image", ""),
        ("triggers_replace = var.image", SERVERS_DEPEND),
    ],
    ids=["other keys", "one for all", "of the servers too"],
)
def test_nothing_that_a_later_drain_needs_is_destroyed(site, body, of_server):
    members = f'resource "terraform_data" "member" {{\n{body}\n}}'
    gate = PROVIDER_GATE.replace("terraform_data.attachment", "terraform_data.member") + members
    deploy(site, "", gate, of_server=of_server)
    why = "has no key of theirs" if "for_each" in body else "before terraform_data.server[1] has drained"
    assert why in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


def test_servers_of_any_type_are_not_replaced_by_the_apply_that_adds_their_gates(site):
    deploy(site, "", gate="")
    for index in range(3):
        site.run("taint", f"terraform_data.server[{index}]")
    site.configure((SERVERS + PROVIDER_GATE).replace("LIFECYCLE", "").replace("TRIGGER", "var.image"))
    assert "apply the gates by themselves first" in roll(site, code=1)
    assert servers(site) == OLD


@pytest.mark.parametrize("name", ['"web"', "terraform_data.server.output"])
def test_the_gate_of_a_server_that_is_gone_does_not_drain_a_new_one_of_that_name(site, name):
    site.start("web")
    site.configure(f"""
        resource "terraform_data" "server" {{ input = "web" }}
        resource "lameduck_gate" "node" {{
          server_id = terraform_data.server.id
          name      = {name}
          mailbox   = "etcd"
        }}
    """)
    site.apply()
    # As a refresh does for a server that was deleted.
    site.run("state", "rm", "terraform_data.server")
    assert "terraform state rm 'lameduck_gate.node'" in roll(site, code=1, arguments=())
    site.run("state", "rm", "lameduck_gate.node")
    roll(site, arguments=())
    assert site.steps() == []


def test_a_new_server_that_never_got_its_gate_is_named_before_it_is_replaced(site):
    deploy(site, gate=PROVIDER_GATE.replace('"20s"', '"8s"').replace("depends_on ", "# depends_on "))
    site.write("sick-v2-0", "")
    roll(site, code=1)
    log = roll(site, "--dry-run", arguments=["-var=image=v3"])
    assert "terraform_data.server[0]: is replaced, and the state has no gate for it" in log


@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_it_resumes_after_a_failed_drain_though_nothing_has_create_before_destroy(site):
    deploy(site, "")
    failing = site.write("fail-v1-0", "")
    roll(site, code=1)
    failing.unlink()
    roll(site)
    assert site.steps() == [*story(1, [0])[:2], *story(1)[1:]]
    assert_rolled(site)


def test_without_surge_it_resumes_at_a_server_that_was_left_half_made(site):
    deploy(site, "")
    site.write("sick-v2-0", "")
    rolling = start_roll(site, "--yes", "--surge", "0")
    until(lambda: "created v2-0" in site.steps(), 120)
    os.killpg(rolling.pid, signal.SIGINT)
    rolling.wait()
    site.run("taint", "terraform_data.server[0]")
    (site.directory / "sick-v2-0").unlink()
    roll(site, "--surge", "0")
    assert servers(site) == NEW


def test_a_new_machine_may_depend_on_something_else_that_is_replaced(site):
    template = (
        'variable "image" { default = "v1" }\nresource "terraform_data" "template" { triggers_replace = var.image }'
    )
    site.start("web")
    site.configure(template)
    site.apply()
    site.configure(f"""{template}
        resource "terraform_data" "server" {{ triggers_replace = terraform_data.template.id }}
        resource "lameduck_gate" "node" {{
          server_id = terraform_data.server.id
          name      = "web"
          mailbox   = "etcd"
        }}
    """)
    roll(site)
    assert_rolled(site)


@pytest.mark.parametrize("name", ['"web"', "terraform_data.server[each.key].output"])
def test_a_new_machine_under_another_key_is_not_drained_for_an_old_one_of_its_name(site, name):
    site.start("web")
    site.configure(f"""
        variable "image" {{ default = "v1" }}
        resource "terraform_data" "server" {{
          for_each = toset([var.image])
          input    = "web"
        }}
        resource "lameduck_gate" "node" {{
          for_each  = toset([var.image])
          server_id = terraform_data.server[each.key].id
          name      = {name}
          mailbox   = "etcd"
        }}
    """)
    site.apply()
    assert "are both named web" in roll(site, code=1)
    assert site.steps() == []


@pytest.mark.parametrize("new_gate", [MODULE_GATE, PROVIDER_GATE.replace("LIFECYCLE", "")], ids=["module", "provider"])
def test_a_new_machine_in_another_block_is_not_drained_for_an_old_one_of_its_name(site, new_gate):
    def pool(image, gate):
        count = f'var.image == "{image}" ? 1 : 0'
        gate = gate.replace('"gate"', f'"{image}"').replace("var.size", count).replace('"GROUP"', f'"{site.group}"')
        gate = gate.replace("terraform_data.server[count.index].output.name", '"web"').replace("depends_on", "#")
        return f'resource "terraform_data" "{image}" {{ count = {count} }}' + gate.replace(".server[", f".{image}[")

    site.start("web")
    text = 'variable "image" { default = "v1" }\n' + pool("v1", MODULE_GATE) + pool("v2", new_gate)
    site.configure(text.replace('"ADDRESS"', f'"{site.etcd.url}"'))
    site.apply()
    assert "are both named web" in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


def test_instances_of_a_module_are_removed_one_in_each_roll(site):
    deploy(site, "", MODULE_GATE)
    assert "each in a roll of its own" in roll(site, code=1, arguments=["-var=size=1"])
    roll(site, arguments=["-var=size=2"])
    assert site.steps() == ["start v1-2", "end v1-2"]


@pytest.mark.parametrize(("when", "index"), [("", 3), ("when = destroy", 0)])
def test_it_resumes_at_a_server_that_could_not_be_created_or_deleted(site, when, index):
    provisioner = f'}}\nprovisioner "local-exec" {{\n{when}\ncommand = "test ! -e bad-${{count.index}}"'
    deploy(site, "", MODULE_GATE, of_server=provisioner)
    site.start("v2-3")
    bad, arguments = site.write(f"bad-{index}", ""), ["-var=image=v2", "-var=size=4"]
    roll(site, "--surge", "0", code=1, arguments=arguments)
    bad.unlink()
    roll(site, "--surge", "0", arguments=arguments)
    assert servers(site) == [*NEW, "v2-3"] and {f"end {name}" for name in OLD} <= set(site.steps())


def test_a_wave_of_two_that_failed_is_finished_together(site):
    deploy(site, lifecycle="")
    fails = [site.write(f"fail-v1-{number}", "") for number in (0, 1)]
    assert start_roll(site, "--yes", "--surge", "2").wait(100) == 1
    for fail in fails:
        fail.unlink()
    narrower = start_roll(site, "--yes")
    assert narrower.wait(100) == 1 and "roll with --surge 2" in narrower.log()
    resumed = start_roll(site, "--yes", "--surge", "2")
    assert resumed.wait(100) == 0, resumed.log()
    assert all(f"end {name}" in site.steps() for name in OLD)


def test_a_resumed_roll_drains_no_machine_of_a_cluster_that_is_not_ready(site):
    deploy(site, gate=PROVIDER_GATE.replace('"20s"', '"6s"'))
    sick = site.write("sick-v2-0", "")
    flags = ["--yes", "--ready-command", "test ! -e red", "--ready-timeout", "1s"]
    assert start_roll(site, *flags).wait(100) == 1
    sick.unlink()
    site.write("red", "")
    resumed = start_roll(site, *flags)
    assert resumed.wait(100) == 1 and "--finish-unready" in resumed.log()
    assert site.steps() == ["created v2-0"]


def test_a_roll_to_yet_another_image_begins_where_the_last_one_stopped(site):
    deploy(site, "")
    site.start("v3-0", "v3-1", "v3-2")
    failing = site.write("fail-v1-1", "")
    roll(site, "--surge", "0", code=1)
    failing.unlink()
    before = len(site.steps())
    roll(site, "--surge", "0", arguments=("-var", "image=v3"))
    after = site.steps()[before:]
    assert after[0] == "start v1-1" and after.index("created v3-1") < after.index("start v2-0")


def test_a_half_replaced_machine_is_not_drained_with_its_replacement(site):
    deploy(site)
    site.write("fail-v1-0", "")
    roll(site, code=1)
    before = site.steps()
    assert "is half replaced" in roll(site, code=1, arguments=("-var", "image=v3"))
    assert site.steps() == before


def test_a_roll_that_is_given_up_names_the_machine_that_it_stopped_at(site):
    deploy(site, "")
    site.write("fail-v1-0", "")
    roll(site, "--surge", "0", code=1)
    for flags, size in [(["--dry-run"], 3), ([], 2)]:
        log = roll(site, "--surge", "0", *flags, arguments=("-var", "image=v1", "-var", f"size={size}"))
        assert "stopped at terraform_data.server[0], which may still be drained" in log


def test_a_machine_that_is_added_does_not_hide_the_one_that_a_roll_stopped_at(site):
    deploy(site, "")
    site.start("v2-3")
    failing = site.write("fail-v1-0", "")
    roll(site, "--surge", "0", code=1)
    failing.unlink()
    ready = ("--ready-timeout", "3s", "--ready-command", "grep -q 'created v2-0' marks", "--finish-unready")
    roll(site, "--surge", "0", *ready, arguments=("-var", "image=v2", "-var", "size=4"))
    assert "end v1-0" in site.steps()


def test_a_closed_terminal_leaves_no_override_and_an_empty_plan_still_has_to_be_ready(site):
    deploy(site)
    override = site.directory / "zz_lameduck_roll_override.tf.json"
    rolling = start_roll(site, "--yes", "--surge", "0")
    until(override.exists, interval=0.005)
    rolling.signal(signal.SIGHUP)
    assert rolling.wait() == 3 and not override.exists()
    site.apply("-var", "image=v2")
    assert "did not succeed" in roll(site, "--ready-command", "false", "--ready-timeout", "1s", code=1)


def test_it_resumes_after_one_drain_of_a_wave_has_failed(site):
    deploy(site, "")
    failing = site.write("fail-v1-0", "")
    roll(site, "--surge", "2", code=1)
    failing.unlink()
    [warning] = [line for line in roll(site, "--surge", "2").splitlines() if "has passed its gate" in line]
    assert "terraform_data.server[1] (deposed" in warning
    assert {f"end {name}" for name in OLD} <= set(site.steps()) and servers(site) == NEW


def test_a_roll_that_is_killed_interrupts_its_apply(site):
    deploy(site)
    site.write("sick-v2-0", "")
    rolling = start_roll(site, "--yes")
    until(lambda: "created v2-0" in site.steps(), 60)
    rolling.kill9()
    until(lambda: "Interrupt received" in rolling.log())
    assert site.steps() == ["created v2-0"]


def test_the_modules_gate_takes_its_request_back_when_terraform_is_killed(site):
    deploy(site, "", MODULE_GATE.replace("count       = var.size", "count = 1"))
    place = ["--etcd", site.etcd.url, "--group", site.group]
    site.agents["v1-0"].cli("fleet", "pause", *place, check=True)
    destroy = site.spawn("-destroy")
    until(lambda: site.etcd.get(f"lameduck/{site.group}/queue/"))
    destroy.kill9()
    until(lambda: not site.etcd.get(f"lameduck/{site.group}/mail/v1-0/request"))
    site.agents["v1-0"].cli("fleet", "resume", *place, check=True)
    until(lambda: site.agents["v1-0"].status()["run"]["state"] != "waiting", 90)
    assert site.steps() == []


def test_sigterm_to_every_process_reaches_terraform_once(site):
    deploy(site)
    site.write("sick-v2-0", "")
    rolling = start_roll(site, "--yes")
    until(lambda: "Creation complete" in rolling.log())
    children = Path(f"/proc/{rolling.pid}/task/{rolling.pid}/children").read_text().split()
    for pid in [rolling.pid, *map(int, children)]:
        os.kill(pid, signal.SIGTERM)
    assert rolling.wait() == 3
    assert "Two interrupts" not in rolling.log() and "v2-0" in servers(site)


def test_a_wrapper_that_hides_the_exit_code_hides_no_change(site):
    deploy(site)
    site.tool = site.write("wrapper", f'#!/bin/sh\n{site.tool} "$@" || test $? = 2\n')
    site.tool.chmod(0o755)
    assert "The roll goes in this order" in roll(site, "--dry-run")


@pytest.mark.parametrize("gate", [MODULE_GATE, PROVIDER_GATE], ids=["module", "provider"])
def test_a_server_that_is_lost_is_replaced_before_any_other(site, gate):
    deploy(site, "", gate)
    # As a refresh does for a server that was deleted.
    site.run("state", "rm", "terraform_data.server[2]")
    roll(site, "--surge", "0")
    assert site.steps() == story(0, [2, 0, 1])


def test_a_drain_that_a_plain_apply_left_half_done_goes_first(site):
    deploy(site, "")
    site.write("fail-v1-2", "")
    site.apply("-replace=terraform_data.server[2]", check=False)
    roll(site, "--surge", "0", code=1)
    assert site.steps() == ["start v1-2"] * 2


def test_the_roll_warns_of_such_a_drain_outside_its_plan_until_that_is_cancelled(site):
    def preview():
        return roll(site, "--surge", "0", "--dry-run", arguments=["-replace=terraform_data.server[0]"])

    deploy(site, "")
    site.write("fail-v1-2", "")
    site.apply("-replace=terraform_data.server[2]", check=False)
    assert "an apply has begun to drain terraform_data.server[2]" in preview()
    cancel = ["gate", "etcd", "--address", site.etcd.url, "--group", site.group, "--name", "v1-2", "--cancel"]
    subprocess.run([binary.path(), *cancel], env=site.env, check=True)
    assert "has begun to drain" not in preview()


def test_a_delete_whose_request_may_have_arrived_counts_as_begun_until_a_refresh(site):
    def begun():
        return [bool(gate["drain_begun"]) for gate in site.state("lameduck_gate")]

    deploy(site, "")
    main = site.directory / "main.tf"
    right = main.read_text()
    main.write_text(right.replace(site.etcd.url, f"http://127.0.0.1:{free_port()}"))
    assert site.apply("-destroy", env={"LAMEDUCK_TIMEOUT": "2s"}, check=False).returncode == 1
    assert any(begun())
    main.write_text(right)
    site.apply("-refresh-only")
    assert begun() == [False] * 3


@pytest.mark.parametrize("asker", ["apply", "roll"])
def test_a_machine_whose_agent_was_only_silent_does_not_go_before_a_half_drained_one(site, asker):
    deploy(site, "")
    site.agents["v1-0"].stop()
    site.env["LAMEDUCK_ACK_TIMEOUT"] = "3s"
    if asker == "roll":
        roll(site, "--surge", "0", code=1)
    else:
        site.apply("-replace=terraform_data.server[0]", check=False)
    del site.env["LAMEDUCK_ACK_TIMEOUT"]
    site.agents["v1-0"].start()
    site.write("fail-v1-2", "")
    site.apply("-replace=terraform_data.server[2]", check=False)
    roll(site, "--surge", "0", code=1)
    assert site.steps() == ["start v1-2"] * 2


def test_a_machine_that_only_timed_out_in_the_queue_does_not_go_before_a_half_drained_one(site):
    deploy(site, "")
    for agent in (site.agents[name] for name in OLD):
        agent.reconfigure(agent.config.read_text().replace("slots = 60", 'slots = 1\nwait_timeout = "3s"'))
    site.write("fail-v1-2", "")
    for index in (2, 0):
        site.apply(f"-replace=terraform_data.server[{index}]", check=False)
    assert site.agents["v1-0"].status()["run"]["state"] == "timed_out"
    roll(site, "--surge", "0", code=1)
    assert site.steps() == ["start v1-2"] * 2


@pytest.mark.parametrize("server_id", ["i-${terraform_data.server[each.value].id}", "${each.key}"])
def test_gates_that_match_no_server_are_not_rolled(site, server_id):
    gates = """
    resource "lameduck_gate" "node" {
      for_each  = { for index in range(var.size) : "web-${index}" => index }
      server_id = "ID"
      name      = terraform_data.server[each.value].output.name
      mailbox   = "etcd"
    }
    """
    deploy(site, "", gates.replace("ID", server_id))
    before = site.state("terraform_data")
    assert "names no server" in roll(site, "--surge", "0", "--allow", "lameduck_gate.node", code=1)
    assert site.state("terraform_data") == before and site.steps() == []


def test_a_kept_machine_is_still_out_after_a_boot(site):
    deploy(site, "", PROVIDER_GATE.replace("mailbox ", "max_concurrent = 1\nkeep = count.index == 2\nmailbox "))
    site.apply("-replace=terraform_data.server[2]", check=False)
    site.agents["v1-2"].kill9()
    site.agents["v1-2"].start_after_boot()
    until(lambda: '"idle"' in "".join(site.etcd.get(f"lameduck/{site.group}/mail/v1-2/answers").values()))
    status = ["gate", "etcd", "--address", site.etcd.url, "--group", site.group, "--name", "v1-2", "--status"]
    assert "out of service" in subprocess.check_output([binary.path(), *status], env=site.env, text=True)
    site.apply("-var", "image=v2", check=False)
    assert {step.split()[1] for step in site.steps()} == {"v1-2"}


def test_a_lost_server_goes_first_though_its_gate_has_no_sibling(site):
    site.start(*OLD, *NEW)
    node = """
        variable "name" {}
        resource "terraform_data" "server" { triggers_replace = var.name }
        resource "lameduck_gate" "it" {
          server_id = terraform_data.server.id
          name      = var.name
          mailbox   = "etcd"
        }
    """
    site.module("node", node)
    calls = [f'module "n{index}" {{\nsource = "./node"\nname = "${{var.image}}-{index}"\n}}\n' for index in range(3)]
    site.configure('variable "image" { default = "v1" }\n' + "".join(calls))
    site.apply()
    site.run("state", "rm", "module.n2.terraform_data.server")
    roll(site, "--surge", "0")
    assert site.steps()[::2] == ["start v1-2", "start v1-0", "start v1-1"]

"""Replacing a cluster's servers one at a time."""

import pytest

from rig.wait import until

both_tools = pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
OLD, NEW = ["old-0", "old-1", "old-2"], ["new-0", "new-1", "new-2"]


def cluster(image, gate="max_concurrent = 1"):
    return f"""
        resource "terraform_data" "server" {{
          count            = 3
          input            = "{image}-${{count.index}}"
          triggers_replace = "{image}"
          lifecycle {{ create_before_destroy = true }}
        }}
        resource "lameduck_gate" "server" {{
          count     = 3
          server_id = terraform_data.server[count.index].id
          mailbox   = "etcd"
          name      = terraform_data.server[count.index].input
          {gate}
          lifecycle {{ create_before_destroy = true }}
        }}
    """


def servers(site):
    return sorted(server["input"]["value"] for server in site.state("terraform_data"))


def in_turn(*names):
    return [f"{event} {name}" for name in names for event in ("start", "end")]


def create(site, gate="max_concurrent = 1"):
    site.start(*OLD, *NEW)
    site.configure(cluster("old", gate))
    site.apply()
    assert site.steps() == []


@both_tools
def test_new_servers_come_first_and_old_ones_drain_in_turn(site):
    create(site)
    site.configure(cluster("new"))
    site.plan()
    assert site.check("--max-unavailable", "1")["findings"] == []
    applied = site.apply("tfplan")

    assert site.steps() == in_turn(*OLD)
    created = applied.times("apply_complete", "create", "terraform_data.server")
    probed = applied.times("apply_complete", "create", "lameduck_gate.server")
    assert len(created) == len(probed) == 3 and max(created + probed) < site.marks()[0][0]
    for index, name in enumerate(OLD):
        [deleted] = applied.times("apply_start", "delete", f"terraform_data.server[{index}]")
        assert {what: at for at, what in site.marks()}[f"end {name}"] < deleted
        assert site.agents[name].status()["run"]["state"] == "drained"
    assert servers(site) == NEW


@both_tools
def test_a_failed_drain_stops_the_roll_and_the_next_apply_resumes_there(site):
    create(site)
    fault = site.write("fail-old-1", "")
    site.configure(cluster("new"))
    failed = site.apply(check=False)

    assert failed.returncode == 1
    drain, held_back = failed.diagnostics()
    assert "old-1 was not drained" in drain and "`hand-over`" in drain and "3 shards have no other home" in drain
    assert "old-2 was not asked to drain" in held_back and "stopped at old-1" in held_back
    assert site.steps() == [*in_turn("old-0"), "start old-1"]
    assert {"old-1", "old-2"} <= set(servers(site))
    assert site.agents["old-2"].status()["run"] is None

    fault.unlink()
    site.plan()
    assert site.check("--max-unavailable", "1")["findings"] == []
    site.apply("tfplan")
    assert site.steps()[3:] == in_turn("old-1", "old-2")
    assert servers(site) == NEW


def test_a_drain_that_has_begun_goes_before_the_others(site):
    create(site)
    fault = site.write("fail-old-2", "")
    assert site.apply("-destroy", "-target=lameduck_gate.server[2]", check=False).returncode == 1
    fault.unlink()
    site.apply("-destroy")
    assert site.steps() == ["start old-2", *in_turn("old-2", "old-0", "old-1")]


def test_two_at_once_and_no_more(site):
    create(site, "max_concurrent = 2")
    holds = [site.write(f"hold-{name}", "") for name in OLD]
    site.plan("-destroy")
    assert [finding["rule"] for finding in site.check("--max-unavailable", "1")["findings"]] == ["too_many"]
    assert site.check("--max-unavailable", "2")["passed"]
    assert site.check("--max-unavailable", "1", "--parallelism", "1")["passed"]
    destroy = site.spawn("tfplan")
    until(lambda: len(site.steps()) >= 2, what="two drains")
    for hold in holds:
        hold.unlink()
    assert destroy.wait() == 0
    assert [step.split()[0] for step in site.steps()[:3]] == ["start", "start", "end"]


def test_a_teardown_takes_no_turns(site):
    create(site)
    holds = [site.write(f"hold-{name}", "") for name in OLD]
    site.env["LAMEDUCK_TEARDOWN"] = "1"
    destroy = site.spawn("-destroy")
    until(lambda: len(site.steps()) == 3, what="three drains at once")
    for hold in holds:
        hold.unlink()
    assert destroy.wait() == 0
    assert site.agents["old-0"].status()["run"]["teardown"] is True


def test_no_old_server_drains_while_a_new_one_is_not_ready(site):
    create(site)
    check = 'ready_command = ["test", "!", "-e", "sick-${terraform_data.server[count.index].input}"]'
    sickness = site.write("sick-new-2", "")
    site.configure(cluster("new", f'max_concurrent = 1\n{check}\nready_timeout = "5s"'))
    failed = site.apply(check=False)
    assert any("new-2 is not ready" in error and "`ready_command`" in error for error in failed.diagnostics())
    assert site.steps() == [] and servers(site) == NEW + OLD

    sickness.unlink()
    site.configure(cluster("new", f"max_concurrent = 1\n{check}"))
    site.plan()
    assert site.check("--max-unavailable", "1")["findings"] == []
    applied = site.apply("tfplan")
    assert site.steps() == in_turn(*OLD) and servers(site) == NEW
    [deleted] = applied.times("apply_start", "delete", "terraform_data.server[2]")
    assert site.marks()[-1][0] < deleted

"""Two gates of one server, of which a plan deletes one."""

import json

import pytest


def leave_a_deposed_twin(site):
    """An apply ends between the create of a gate and the delete of its twin."""
    site.start("db-1")
    site.configure("""
        variable "note" { default = "a" }
        resource "terraform_data" "lookup" { input = { id = "db-1", note = var.note } }
        resource "lameduck_gate" "db" {
          server_id = terraform_data.lookup.output.id
          mailbox   = "etcd"
          lifecycle { create_before_destroy = true }
        }
        resource "terraform_data" "record" {
          triggers_replace = [lameduck_gate.db.server_id, var.note]
          provisioner "local-exec" { command = "test ! -e broken" }
        }
    """)
    site.apply()
    broken = site.write("broken", "")
    assert site.apply("-var", "note=b", check=False).returncode == 1
    assert len(site.state("lameduck_gate")) == 2
    broken.unlink()


@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_the_rerun_of_an_apply_that_left_a_twin_does_not_drain(site):
    leave_a_deposed_twin(site)
    assert "has two gates" in str(site.apply("-var", "note=b", check=False).diagnostics())
    site.apply("-var", "note=b", env={"LAMEDUCK_SKIP": "db-1"})
    assert site.steps() == [] and len(site.state("lameduck_gate")) == 1
    site.apply("-destroy")
    assert site.steps() == ["start db-1", "end db-1"]


def test_a_destroy_of_both_says_how_to_go_on_and_then_drains(site):
    leave_a_deposed_twin(site)
    assert "-refresh=false" in str(site.apply("-destroy", "-var", "note=b", check=False).diagnostics())
    site.apply("-destroy", "-var", "note=b", "-refresh=false")
    assert site.steps() == ["start db-1", "end db-1"]


def gates(block, ids, group="null"):
    arguments = f'count = {len(ids)}\nserver_id = {json.dumps(ids)}[count.index]\nmailbox = "etcd"\ngroup = {group}'
    return f'resource "lameduck_gate" "{block}" {{\n{arguments}\n}}\n'


@pytest.mark.parametrize("change", ["renamed", "renamed, and names its group", "shifted"])
def test_a_server_whose_gate_gets_another_address_does_not_drain(site, change):
    site.start("db-1", "db-2")
    site.configure(gates("old", ["db-1", "db-2"]))
    site.apply()
    group = f'"{site.group}"' if "group" in change else "null"
    site.configure(gates("old" if change == "shifted" else "new", ["db-2"], group))
    assert "Machine db-2 has two gates" in str(site.apply(check=False).diagnostics())
    assert site.steps() == []
    site.apply(env={"LAMEDUCK_SKIP": "db-2"})
    assert site.steps() == ["start db-1", "end db-1"]


def test_a_namesake_in_another_group_is_no_twin(site):
    site.start("db-1")
    other = gates("other", ["db-1"], '"other"').replace("mailbox", "probe = false\nmailbox")
    site.configure(gates("db", ["db-1"]) + other)
    site.apply()
    site.configure(other)
    site.apply()
    assert site.steps() == ["start db-1", "end db-1"]


@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_the_plan_warns_of_a_tainted_gate(site):
    def warns():
        return "Machine db-1 may drain" in site.run("plan", "-no-color").stdout

    site.start("db-1")
    site.configure(gates("db", ["db-1"]))
    assert not warns()
    site.apply()
    assert not warns()
    site.run("taint", "lameduck_gate.db[0]")
    assert warns()
    site.apply(env={"LAMEDUCK_SKIP": "db-1"})
    assert site.steps() == []


@pytest.mark.parametrize(("region", "is_twin"), [("null", True), ('"eu-de"', True), ('"eu-nl"', False)])
def test_a_gate_that_names_no_region_may_be_in_any(site, region, is_twin):
    def gate(block, region):
        arguments = f'server_id = "db-1"\nmailbox = "openstack"\nregion = {region}\nprobe = false'
        return f'resource "lameduck_gate" "{block}" {{\n{arguments}\n}}\n'

    site.configure(gate("old", region))
    site.apply()
    site.configure(gate("new", '"eu-de"'))
    assert ("has two gates" in site.run("plan", "-no-color", check=False).stderr) == is_twin

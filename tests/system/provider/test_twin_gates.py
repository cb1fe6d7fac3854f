"""Two gates of one server, of which a plan deletes one."""

import pytest


@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_the_rerun_of_an_apply_that_ended_between_a_new_gate_and_its_twins_delete_does_not_drain(site):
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
    assert "has two gates" in str(site.apply("-var", "note=b", check=False).diagnostics())
    site.apply("-var", "note=b", env={"LAMEDUCK_SKIP": "db-1"})
    assert site.steps() == [] and len(site.state("lameduck_gate")) == 1
    site.apply("-destroy")
    assert site.steps() == ["start db-1", "end db-1"]


def test_a_destroy_of_both_drains(site):
    site.start("db-1")
    site.configure('resource "lameduck_gate" "db" {\ncount = 2\nserver_id = "db-1"\nmailbox = "etcd"\n}')
    site.apply()
    site.apply("-destroy")
    assert site.steps() == ["start db-1", "end db-1"]

"""`lameduck plan-check` as a pipeline uses it: its input, output and exit codes."""

import json
import subprocess

import pytest

from rig import binary
from rig.paths import PROJECT


def cluster(gate="", server_id="terraform_data.web[each.key].id"):
    return f"""
        resource "terraform_data" "web" {{ for_each = toset(["a]\\"", "b", "c"]) }}
        resource "lameduck_gate" "web" {{
          for_each  = toset(["a]\\"", "b", "c"])
          server_id = {server_id}
          mailbox   = "etcd"
          probe     = false
          {gate}
        }}
    """


@pytest.fixture(scope="module")
def planned(open_site):
    """A site whose plan replaces one server behind its gate's back."""
    with open_site("terraform") as site:
        site.configure(cluster())
        site.apply()
        site.plan('-target=terraform_data.web["b"]', '-replace=terraform_data.web["b"]')
        yield site


def test_a_finding_names_the_address_and_the_fix(planned, lameduck):
    done = lameduck.run("plan-check", planned.directory / "plan.json")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        'error: terraform_data.web["b"]: is replaced undrained: '
        'its gate lameduck_gate.web["b"] is left out of the plan',
        """  fix: plan without -target, or add -target='lameduck_gate.web["b"]'""",
        "failed: 3 gates in the state; none will run",
    ]


@pytest.mark.parametrize(
    ("address", "code"),
    [
        ('terraform_data.web["b"]', 0),
        ("lameduck_gate.web", 0),
        ('terraform_data.web["c"]', 1),
        ("terraform_data.we", 1),
    ],
)
def test_allow_covers_only_what_it_names(planned, lameduck, address, code):
    done = lameduck.run("plan-check", planned.directory / "plan.json", "--allow", address)
    assert done.returncode == code and "is left out of the plan" in done.stdout


def test_the_plan_as_people_save_and_pass_it(planned, lameduck):
    text = (planned.directory / "plan.json").read_text()
    expected = lameduck.run("plan-check", planned.directory / "plan.json").stdout
    windows = "\ufeff" + json.dumps(json.loads(text), indent=2).replace("\n", "\r\n")
    assert lameduck.run("plan-check", lameduck.write("windows.json", windows)).stdout == expected
    for encoding in ("utf-16-le", "utf-16-be"):
        (lameduck.directory / "powershell.json").write_bytes(windows.encode(encoding))
        assert lameduck.run("plan-check", "powershell.json").stdout == expected
    assert lameduck.run("plan-check", "-", stdin=text).stdout == expected
    piped = ["bash", "-c", '"$0" plan-check <(sleep 0.3; cat plan.json)', binary.path()]
    assert subprocess.run(piped, cwd=planned.directory, capture_output=True, text=True).stdout == expected


def test_anything_but_a_plan_is_refused_by_name(planned, lameduck):
    text = (planned.directory / "plan.json").read_text()
    mistakes = {
        "binary plan": (planned.directory / "tfplan").read_bytes(),
        "state file": (planned.directory / "terraform.tfstate").read_bytes(),
        "shows a state": planned.run("show", "-json").stdout.encode(),
        "log of `terraform plan -json`": planned.run("plan", "-json").stdout.encode(),
        "does not begin with a JSON object": planned.run("show", "tfplan").stdout.encode(),
        "empty": b"\n",
        "cut short": text[:500].encode(),
        "not valid JSON": (text + text).encode(),
        "not a Terraform plan": b"{}",
        "failed while planning": json.dumps({**json.loads(text), "errored": True}).encode(),
        "reads 1.x": json.dumps({**json.loads(text), "format_version": "2.0"}).encode(),
    }
    file = lameduck.directory / "mistake"
    for cause, content in mistakes.items():
        file.write_bytes(content)
        done = lameduck.run("plan-check", file)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr, done.stderr
    assert "No such file" in lameduck.run("plan-check", "missing.json").stderr


def test_gates_without_a_limit_all_count(site):
    site.configure(cluster())
    site.apply()
    site.plan("-destroy")
    assert site.check("--max-unavailable", "3")["passed"]
    [finding] = site.check("--max-unavailable", "2")["findings"]
    assert finding["rule"] == "too_many" and "3 machines" in finding["message"]

    # A limit that this very apply brings is not one that its deletes see.
    replace = [f"-replace=terraform_data.web[{json.dumps(key)}]" for key in "bc"]
    site.configure(cluster("max_concurrent = 1"))
    site.plan(*replace)
    assert site.check()["at_once"] == 2
    site.apply()
    site.plan(*replace)
    review = site.check("--max-unavailable", "1")
    assert not review["passed"] and [finding["rule"] for finding in review["findings"]] == ["all_out"]


def test_a_gate_with_a_pasted_id_does_not_hold_its_server(site):
    site.configure('resource "terraform_data" "web" {}')
    site.apply()
    pasted = f'server_id = "{site.state("terraform_data")[0]["id"]}"\nmailbox = "etcd"\nprobe = false'
    site.configure(f'resource "terraform_data" "web" {{}}\nresource "lameduck_gate" "web" {{\n{pasted}\n}}')
    site.apply()
    site.plan("-destroy")
    assert [finding["rule"] for finding in site.check()["findings"]] == ["unordered"]


def test_a_replacement_that_overlaps_needs_a_fleet_name_of_its_own(site):
    def named(name):
        return cluster(f'name = "{name}"\nlifecycle {{ create_before_destroy = true }}')

    site.configure(named("db"))
    site.apply()
    for name, rules in [("db", ["same_name"]), ("db-2", [])]:
        site.configure(named(name))
        site.plan('-replace=terraform_data.web["b"]')
        assert [finding["rule"] for finding in site.check()["findings"]] == rules


def test_a_gate_that_is_replaced_may_not_take_the_name_of_one_that_goes(site):
    def gate(block, server, name):
        return f"""
            resource "terraform_data" "{block}" {{ triggers_replace = "{server}" }}
            resource "lameduck_gate" "{block}" {{
              server_id = terraform_data.{block}.id
              name      = "{name}"
              mailbox   = "etcd"
              probe     = false
            }}
        """

    site.configure(gate("blue", "old", "web") + gate("green", "old", "spare"))
    site.apply()
    site.configure(gate("green", "new", "web"))
    site.plan()
    assert [finding["rule"] for finding in site.check()["findings"]] == ["same_name"]


@pytest.mark.parametrize(("form", "change"), [("provider", "input"), ("module", "triggers_replace")])
def test_an_id_that_is_unknown_and_may_come_out_the_same_is_an_error(site, form, change):
    site.start("db-1")
    outputs = {"id": {"value": "db-1", "type": "string"}}
    site.write("servers.tfstate", json.dumps({"version": 4, "serial": 1, "outputs": outputs, "resources": []}))
    gates = {
        "provider": 'resource "lameduck_gate" "db" {\nmailbox = "etcd"\nlifecycle { create_before_destroy = true }',
        "module": f"""module "gate" {{
            source      = "{PROJECT}/packaging/terraform/gate"
            target      = "etcd"
            name        = "db-1"
            group       = "{site.group}"
            environment = {{ LAMEDUCK_ADDRESS = "{site.etcd.url}" }}""",
    }
    site.configure(f"""
        variable "note" {{ default = "a" }}
        resource "terraform_data" "unrelated" {{ {change} = var.note }}
        data "terraform_remote_state" "servers" {{
          backend    = "local"
          config     = {{ path = "servers.tfstate" }}
          depends_on = [terraform_data.unrelated]
        }}
        {gates[form]}
          server_id = data.terraform_remote_state.servers.outputs.id
        }}
    """)
    site.apply()
    site.plan("-var", "note=b")
    [finding] = site.check()["findings"]
    assert (finding["severity"], finding["rule"]) == ("error", "server_stays")
    if form == "provider":
        for _ in range(2):
            assert "the same `server_id`" in str(site.apply("-var", "note=b", check=False).diagnostics())
        site.env["LAMEDUCK_SKIP"] = "db-1"
        site.plan("-var", "note=b")
        assert [finding["rule"] for finding in site.check()["findings"]] == ["server_stays"]
        site.apply("-var", "note=b")
        assert site.steps() == [] and len(site.state("lameduck_gate")) == 1


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [("", []), ("max_concurrent = 1", ["--teardown"]), ("max_concurrent = 1\ngroup = each.key\nprobe = false", [])],
)
def test_kept_machines_stay_out_of_service_together(site, arguments, flags):
    site.start("a", "b")
    site.configure(
        """
        variable "size" { default = 2 }
        resource "terraform_data" "server" { for_each = toset(slice(["a", "b"], 0, var.size)) }
        resource "lameduck_gate" "node" {
          for_each  = terraform_data.server
          server_id = each.value.id
          name      = each.key
          mailbox   = "etcd"
          keep      = true
          ARGUMENTS
        }
    """.replace("ARGUMENTS", arguments)
    )
    site.apply()
    site.plan("-var", "size=0")
    assert site.check("--parallelism", "1", *flags)["unavailable"] == 2

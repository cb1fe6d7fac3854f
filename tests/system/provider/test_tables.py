"""Each way that Terraform treats a gate: what the apply does, and whether `plan-check` foretold it.

An order is told in `D` (the drain ends), `S-` (the server's delete begins) and `S+` (its replacement exists). Rows that
need the same kind of plan share one, each with its own server, gate and agent. A gate is the shipped `module`, the
provider's `resource`, or a `provisioner` written by hand, which can go wrong in ways that the module cannot.
"""

import re
from dataclasses import dataclass, field, replace

import pytest

from rig.paths import PROJECT

CBD = "lifecycle { create_before_destroy = true }"
PROVISIONER = """
    provisioner "local-exec" {
      when        = destroy
      command     = "lameduck gate etcd"
      environment = self.input
    }
"""


@dataclass(frozen=True)
class Shape:
    """A row's configuration."""

    image: int = 1
    count: int = 1
    server: bool = True
    gate: bool = True
    removed: str = ""
    in_module: bool = False
    server_lines: str = ""
    gate_lines: str = ""
    triggers: bool = True
    dependent_lines: str = ""


@dataclass(frozen=True)
class Row:
    form: str
    name: str
    order: str
    error: str | None = None
    warning: str | None = None
    shape: Shape = Shape()
    change: dict = field(default_factory=dict)
    plan: str = "apply"
    taint: str = ""

    @property
    def id(self):
        return f"{self.form}_{self.name}"

    @property
    def server(self):
        return f"terraform_data.{self.id}"

    @property
    def gate(self):
        if self.form == "module":
            return f"module.{self.id}[0].terraform_data.gate"
        resource = f"{'lameduck_gate' if self.form == 'resource' else 'terraform_data'}.{self.id}__gate"
        return f"module.{self.id}[0].{resource}" if self.shape.in_module else f"{resource}[0]"


NEW_IMAGE, NOTHING_LEFT = {"image": 2}, {"server": False, "gate": False}
IN_MODULE, SERVER_CBD, BOTH_CBD = (
    Shape(in_module=True),
    Shape(server_lines=CBD),
    Shape(server_lines=CBD, gate_lines=CBD),
)

ROWS = [
    Row("module", "destroy", "D S-", plan="destroy"),
    Row("module", "destroy_target", "D S-", plan="destroy-target"),
    Row("module", "replaced", "D S- S+", change=NEW_IMAGE),
    Row("module", "count_lowered", "D S-", change={"count": 0}),
    Row("module", "gate_tainted", "S- S+", "tainted", change=NEW_IMAGE, taint="gate"),
    Row("module", "deleted", "S-", "block_removed", change=NOTHING_LEFT),
    Row("module", "server_cbd", "D S+ S-", warning="drained_first", shape=SERVER_CBD, change=NEW_IMAGE),
    Row("module", "inherited", "S+ S-", "create_before_destroy", shape=Shape(dependent_lines=CBD), change=NEW_IMAGE),
    Row("module", "target", "S- S+", "targeted", change=NEW_IMAGE, plan="target"),
    Row("provisioner", "destroy", "D S-", plan="destroy"),
    Row("provisioner", "destroy_target", "D S-", plan="destroy-target"),
    Row("provisioner", "replaced", "D S- S+", change=NEW_IMAGE),
    Row("provisioner", "server_tainted", "D S- S+", taint="server"),
    Row("provisioner", "count_lowered", "D S-", change={"count": 0}),
    Row("provisioner", "no_triggers", "S- S+", "not_replaced", shape=Shape(triggers=False), change=NEW_IMAGE),
    Row("provisioner", "gate_tainted", "S- S+", "tainted", change=NEW_IMAGE, taint="gate"),
    Row("provisioner", "gate_tainted_alone", "", taint="gate"),
    Row("provisioner", "gate_tainted_destroy", "S-", "tainted", plan="destroy", taint="gate"),
    Row("provisioner", "block_deleted", "S-", "block_removed", change=NOTHING_LEFT),
    Row("provisioner", "block_deleted_alone", "", warning="gate_dropped", change={"gate": False}),
    Row("provisioner", "removed_block", "D S-", change={**NOTHING_LEFT, "removed": "true"}),
    Row("provisioner", "removed_block_alone", "D", "server_stays", change={"gate": False, "removed": "true"}),
    Row("provisioner", "forgotten", "S-", "forgotten", change={**NOTHING_LEFT, "removed": "false"}),
    Row("provisioner", "server_cbd", "D S+ S-", warning="drained_first", shape=SERVER_CBD, change=NEW_IMAGE),
    Row("provisioner", "gate_cbd", "S+ S-", "create_before_destroy", shape=Shape(gate_lines=CBD), change=NEW_IMAGE),
    Row(
        "provisioner", "inherited", "S+ S-", "create_before_destroy", shape=Shape(dependent_lines=CBD), change=NEW_IMAGE
    ),
    Row("provisioner", "gate_cbd_destroy", "D S-", shape=Shape(gate_lines=CBD), plan="destroy"),
    Row("provisioner", "gate_cbd_count_lowered", "D S-", shape=Shape(gate_lines=CBD), change={"count": 0}),
    Row("provisioner", "target", "S- S+", "targeted", change=NEW_IMAGE, plan="target"),
    Row("resource", "destroy", "D S-", plan="destroy"),
    Row("resource", "destroy_tainted", "D S-", plan="destroy", taint="gate"),
    Row("resource", "destroy_target", "D S-", plan="destroy-target"),
    Row("resource", "module_deleted", "D S-", shape=IN_MODULE, change=NOTHING_LEFT),
    Row("resource", "replaced", "D S- S+", change=NEW_IMAGE),
    Row("resource", "server_cbd", "D S+ S-", warning="drained_first", shape=SERVER_CBD, change=NEW_IMAGE),
    Row("resource", "both_cbd", "S+ D S-", shape=BOTH_CBD, change=NEW_IMAGE),
    Row("resource", "gate_tainted_alone", "D", "server_stays", taint="gate"),
    Row("resource", "block_deleted_alone", "D", "server_stays", change={"gate": False}),
    Row("resource", "updated", "", change={"gate_lines": 'kind = "stop"'}),
    Row("resource", "sees_old_values", "D S- S+", change={**NEW_IMAGE, "gate_lines": "enabled = false"}),
    Row("resource", "target", "S- S+", "targeted", change=NEW_IMAGE, plan="target"),
]


def block(head, *lines):
    return "\n".join([f"{head} {{", *lines, "}\n"])


def gate_block(site, row, shape, server_id, count):
    lines = f"{count}\n{shape.gate_lines}"
    if row.form == "module":
        source = f'source = "{PROJECT}/packaging/terraform/gate"'
        machine = f'server_id = {server_id}\ntarget = "etcd"\nname = "{row.id}"\ngroup = "{site.group}"'
        store = f'environment = {{ LAMEDUCK_ADDRESS = "{site.etcd.url}" }}'
        return block(f'module "{row.id}"', source, lines, machine, store)
    if row.form == "resource":
        name = row.id if shape.image == 1 else f"{row.id}-new"
        arguments = f'server_id = {server_id}\nmailbox = "etcd"\nname = "{name}"\nprobe = false'
        return f'resource "lameduck_gate" "{row.id}__gate" {{\n{arguments}\n{lines}\n}}\n'
    place = f'LAMEDUCK_ADDRESS = "{site.etcd.url}", LAMEDUCK_GROUP = "{site.group}", LAMEDUCK_NAME = "{row.id}"'
    arguments = f"input = {{ {place}, SERVER_ID = {server_id} }}\n" + shape.triggers * f"triggers_replace = {server_id}"
    return f'resource "terraform_data" "{row.id}__gate" {{\n{arguments}\n{lines}\n{PROVISIONER}\n}}\n'


def configuration(site, row, shape):
    count, server_id, hcl = f"count = {shape.count}", f"{row.server}[count.index].id", ""
    if shape.server:
        hcl += block(
            f"resource terraform_data {row.id}", count, f"triggers_replace = {shape.image}", shape.server_lines
        )
    if shape.gate and shape.in_module:
        site.module(row.id, block("variable id") + gate_block(site, row, shape, "var.id", ""))
        hcl += block(f'module "{row.id}"', f'source = "./{row.id}"', count, f"id = {server_id}")
    elif shape.gate:
        hcl += gate_block(site, row, shape, server_id, count)
    if shape.dependent_lines:
        output = f"module.{row.id}[0].server_id" if row.form == "module" else f"{row.gate}.id"
        trigger = f"triggers_replace = {output}"
        hcl += block(f"resource terraform_data {row.id}__user", trigger, shape.dependent_lines)
    if shape.removed:
        lifecycle = block("lifecycle", f"destroy = {shape.removed}")
        provisioner = PROVISIONER if shape.removed == "true" else ""
        hcl += block("removed", f"from = {row.gate.removesuffix('[0]')}", lifecycle, provisioner)
    return hcl


def play(site, rows):
    """For each row, the order in which things happened and the findings about it."""
    site.start(*(row.id for row in rows))
    site.configure("".join(configuration(site, row, row.shape) for row in rows))
    site.apply()
    for row in rows:
        if row.taint:
            site.run("taint", row.gate if row.taint == "gate" else f"{row.server}[0]")
    site.configure("".join(configuration(site, row, replace(row.shape, **row.change)) for row in rows))
    flags = ["-destroy"] if "destroy" in rows[0].plan else []
    site.plan(*flags, *(f"-target={row.server}" for row in rows if "target" in row.plan))
    review = site.check(*(f"--removed={row.gate}" for row in rows if row.change.get("removed") == "true"))
    applied = site.apply("tfplan")

    def result(row):
        events = [(at, "D") for at, what in site.marks() if what == f"end {row.id}"]
        events += [(at, "S-") for at in applied.times("apply_start", "delete", row.server)]
        events += [(at, "S+") for at in applied.times("apply_complete", "create", row.server)]
        findings = [it for it in review["findings"] if re.search(rf"\.{row.id}(__gate)?\b", it["address"])]
        return [name for _, name in sorted(events)], findings, row.gate in review["drains"]

    return {row.id: result(row) for row in rows}


@pytest.mark.parametrize("plan", ["apply", "destroy", "target", "destroy-target"])
@pytest.mark.parametrize("site", ["terraform", "tofu"], indirect=True)
def test_plan_check_agrees_with_the_apply(site, plan):
    rows = [row for row in ROWS if row.plan == plan]
    results = play(site, rows)

    def rules(findings, severity):
        return ", ".join(finding["rule"] for finding in findings if finding["severity"] == severity) or None

    seen = {
        name: (" ".join(order), rules(found, "error"), rules(found, "warning"))
        for name, (order, found, _) in results.items()
    }
    assert seen == {row.id: (row.order, row.error, row.warning) for row in rows}
    for name, (order, findings, foretold_drain) in results.items():
        harmless = [event for event in order if event != "S+"] in ([], ["D", "S-"])
        assert harmless == (rules(findings, "error") is None), name
        assert foretold_drain == ("D" in order), name

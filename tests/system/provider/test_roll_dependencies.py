"""Whatever a gate has in `depends_on` outlives its drain, also in a roll."""

import pytest

from rig import tools
from rig.paths import PROJECT
from standins.openstack import Cloud, HostMachine
from system.provider.test_roll import MARK, roll, start_roll

IMAGE = 'variable "image" { default = "v1" }\n'
REPLACED, REMOVED = "triggers_replace = var.image", 'var.image == "v1" ? 1 : 0'
NEEDS_ROUTER = "depends_on = [terraform_data.router]"
NEEDS_OPENSTACK = 'terraform {\n required_providers {\n openstack = { source = "hashicorp/openstack" }\n }\n}\n'


def block(name, count, more=""):
    return f"""
        resource "terraform_data" "{name}" {{
          count = {count}
          input = {{ name = "{name}-${{count.index}}", site = abspath(path.root) }}
          {more}
          provisioner "local-exec" {{
            when    = destroy
            command = "{MARK.replace("WHAT", "destroyed")}"
          }}
        }}
    """


def pool(name, count, of_gate="", of_server=REPLACED):
    return f"""
        {block(name, count, of_server)}
        resource "lameduck_gate" "{name}" {{
          count     = {count}
          server_id = terraform_data.{name}[count.index].id
          name      = "{name}-${{count.index}}"
          mailbox   = "etcd"
          {of_gate}
        }}
    """


def deploy(site, config):
    site.start("db-0", "web-0", "web-1")
    site.configure(IMAGE + config)
    site.apply()


def test_a_server_that_another_gate_needs_does_not_go_first(site):
    deploy(site, pool("db", REMOVED, "", "") + pool("web", REMOVED, "depends_on = [terraform_data.db]", ""))
    assert "before terraform_data.web[0] has drained" in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


@pytest.mark.parametrize("case", ["pool of one", "pools of one size", "module", "follows the servers"])
def test_a_router_does_not_go_with_the_first_machine(site, case):
    site.module("cluster", IMAGE + pool("web", 2))
    configs = {
        "pool of one": pool("db", 1, NEEDS_ROUTER) + pool("web", 2, NEEDS_ROUTER),
        "pools of one size": pool("db", 1, NEEDS_ROUTER) + pool("web", 1, NEEDS_ROUTER),
        "module": f'module "cluster" {{\nsource = "./cluster"\nimage = var.image\n{NEEDS_ROUTER}\n}}',
        "follows the servers": pool("web", 2, NEEDS_ROUTER),
    }
    follows = "depends_on = [terraform_data.web]" if case == "follows the servers" else ""
    deploy(site, block("router", REMOVED, follows) + configs[case])
    code = start_roll(site, "--yes", "--surge", "0").wait(240)
    assert site.steps() == [] if code else site.steps()[-1] == "destroyed router-0"


def test_a_volume_that_only_one_machine_has_goes_with_that_one(site):
    attachment = block("attachment", 1, "triggers_replace = terraform_data.web[count.index].id")
    deploy(site, attachment + pool("web", 2, "depends_on = [terraform_data.attachment]"))
    roll(site, "--surge", "0")
    assert site.steps()[:4] == ["start web-0", "end web-0", "destroyed attachment-0", "destroyed web-0"]


def test_a_route_through_another_pools_server_is_not_the_first_machines(site):
    route = block("router", REMOVED, "triggers_replace = terraform_data.db[0].id")
    deploy(site, pool("db", 1, "", "") + route + pool("web", 2, NEEDS_ROUTER))
    code = start_roll(site, "--yes", "--surge", "0").wait(240)
    assert site.steps() == [] if code else site.steps()[-1] == "destroyed router-0"


def test_a_module_that_is_deleted_keeps_its_router_to_the_end(site):
    site.module("cluster", IMAGE + pool("web", 2))
    deploy(site, block("router", REMOVED) + f'module "cluster" {{\nsource = "./cluster"\n{NEEDS_ROUTER}\n}}')
    site.configure(IMAGE + block("router", REMOVED))
    start_roll(site, "--yes", "--surge", "0").wait(240)
    marks = site.steps()
    assert "destroyed router-0" not in marks or "end web-1" in marks[: marks.index("destroyed router-0")]


def test_a_pool_that_another_depends_on_is_replaced_first_and_allow_waives_the_rest(site):
    needs = "depends_on = [terraform_data.db, terraform_data.router]"
    deploy(site, block("router", 1, REPLACED) + pool("db", 1) + pool("web", 2, needs))
    assert "give --allow terraform_data.router" in roll(site, "--surge", "0", code=1)
    roll(site, "--surge", "0", "--allow", "terraform_data.router")
    assert [mark for mark in site.steps() if mark.startswith("end")] == ["end db-0", "end web-0", "end web-1"]


@pytest.mark.parametrize("case", ["block deleted", "count of none", "behind a route"])
def test_a_router_that_the_servers_need_too_does_not_go_with_the_first(site, case):
    needy = f"{REPLACED}\n{NEEDS_ROUTER}"
    if case == "behind a route":
        pools = block("route", 2, NEEDS_ROUTER) + pool("web", 2, "depends_on = [terraform_data.route]", needy)
        deploy(site, block("router", REMOVED) + pools)
    else:
        deploy(site, block("router", 1) + pool("web", 2, NEEDS_ROUTER, needy))
        site.configure(IMAGE + pool("web", 2) + (block("router", 0) if case == "count of none" else ""))
    process = start_roll(site, "--yes", "--surge", "0")
    if case == "behind a route":
        assert process.wait(240) == 1 and site.steps() == []
    else:
        assert process.wait(240) == 0
        assert process.log().index("router[0]: Destruction complete") > process.log().index("Applying the rest")


def resizable_pool(name):
    return f"""
        resource "openstack_compute_instance_v2" "{name}" {{
          count     = 2
          name      = "{name}-${{count.index}}"
          image_id  = "debian"
          flavor_id = var.image == "v1" ? "small" : "large"
          lifecycle {{ replace_triggered_by = [terraform_data.image] }}
        }}
        resource "lameduck_gate" "{name}" {{
          count     = 2
          server_id = openstack_compute_instance_v2.{name}[count.index].id
          name      = "{name}-${{count.index}}"
          mailbox   = "etcd"
        }}
    """


def test_an_inventory_brings_no_other_pool_in_to_be_resized_in_place(site, mirror, cleanup, tmp_path):
    cloud = cleanup.enter_context(Cloud())
    for number in range(8):
        cloud.add(HostMachine(tmp_path / f"console-{number}")).flavor = "small" if number < 4 else "large"
    site.start("db-0", "db-1", "web-0", "web-1")
    site.env |= cloud.variables()
    site.write("main.tf", "")
    site.write("cloud_override.tf", NEEDS_OPENSTACK)
    inventory = "concat(openstack_compute_instance_v2.db[*].id, openstack_compute_instance_v2.web[*].id)"
    shared = f"""
        resource "terraform_data" "image" {{ input = var.image }}
        resource "terraform_data" "inventory" {{ input = {inventory} }}
    """
    site.configure(IMAGE + shared + resizable_pool("db") + resizable_pool("web"))
    site.run("init", f"-plugin-dir={mirror}", f"-plugin-dir={tools.terraform_plugins()}")
    site.apply()
    roll(site, "--surge", "0")
    assert not [request for request in cloud.requests if b"resize" in request.body]
    assert [mark for mark in site.steps() if mark.startswith("end")] == [
        "end db-0",
        "end db-1",
        "end web-0",
        "end web-1",
    ]


def test_a_router_that_a_gate_names_through_an_output_is_needed(site):
    site.module("net", IMAGE + block("router", 1, REPLACED) + 'output "id" { value = terraform_data.router[0].id }')
    needs, net = "depends_on = [module.net.id]", 'module "net" {\nsource = "./net"\nimage = var.image\n}\n'
    deploy(site, net + pool("web", 2, needs, f"{REPLACED}\n{needs}"))
    assert "before terraform_data.web[1] has drained" in roll(site, "--surge", "0", code=1)


def test_a_pool_of_the_same_size_whose_block_is_deleted_is_still_needed(site):
    deploy(site, pool("db", 1, "", "") + pool("web", 1, "depends_on = [terraform_data.db]", ""))
    site.configure(IMAGE + pool("web", 0, "", ""))
    assert "before terraform_data.web[0] has drained" in roll(site, "--surge", "0", code=1)


@pytest.mark.parametrize("named", ["terraform_data.route", "data.terraform_remote_state.route"])
def test_what_a_named_block_is_built_on_outlives_the_drains(site, named):
    site.write("empty.json", '{"version": 4, "serial": 1, "lineage": "x", "outputs": {}, "resources": []}')
    routes = f"""
        resource "terraform_data" "route" {{ input = terraform_data.router[0].id }}
        data "terraform_remote_state" "route" {{
          backend = "local"
          config  = {{ path = "empty.json" }}
          {NEEDS_ROUTER}
        }}
    """
    servers = pool("web", 2, f"depends_on = [{named}]", f"{REPLACED}\n{NEEDS_ROUTER}")
    deploy(site, block("router", 1, REPLACED) + routes + servers)
    assert "terraform_data.router" in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


def test_the_modules_gate_rolls_on_a_cloud_with_its_defaults(site, mirror, cleanup, start_agent, tmp_path):
    cloud = cleanup.enter_context(Cloud())
    for number in range(4):
        server = cloud.add(HostMachine(tmp_path / f"console-{number}"))
        table = f'metadata_url = "{server.service.url}"\nconsole = "{server.machine.device}"\ninterval = "0.3s"'
        step = f'[[step]]\nname = "mark"\nrun = "echo $(date +%s.%N) drained {number} >>{site.directory}/marks"'
        server.machine.agent = start_agent(f"[openstack]\n{table}\n{step}")
    site.env |= cloud.variables()
    site.write("main.tf", "")
    site.write("cloud_override.tf", NEEDS_OPENSTACK)
    site.configure("")
    servers = f"""
        resource "openstack_compute_instance_v2" "member" {{
          count     = 2
          name      = "member-${{count.index}}"
          image_id  = "debian"
          flavor_id = "small"
          user_data = var.image
        }}
        module "gate" {{
          source    = "{PROJECT}/packaging/terraform/gate"
          count     = 2
          server_id = openstack_compute_instance_v2.member[count.index].id
          then      = "hold"
        }}
    """
    site.write("site.tf", IMAGE + servers)
    site.run("init", f"-plugin-dir={mirror}", f"-plugin-dir={tools.terraform_plugins()}")
    site.apply()
    roll(site, "--surge", "0")
    assert sorted(site.steps()) == ["drained 0", "drained 1"]


def test_the_index_of_a_module_for_each_listener_is_not_a_machines(site):
    members = block("member", 2, "triggers_replace = var.ids[count.index]")
    site.module("listener", f'variable "ids" {{}}\n{members}')
    listeners = 'module "listener" {\nsource = "./listener"\ncount = 2\nids = terraform_data.web[*].id\n}'
    deploy(site, pool("web", 2, "depends_on = [module.listener]") + listeners)
    assert "module.listener" in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


def registration(repeat, ids):
    """Plays a pool member or a DNS record."""
    return f"""
        resource "terraform_data" "member" {{
          {repeat}
          triggers_replace = {ids}
          provisioner "local-exec" {{ command = "echo $(date +%s.%N) registered >>marks" }}
        }}
    """


@pytest.mark.parametrize("case", ["keyed record", "optional record", "module for each", "beside a single server"])
def test_a_new_server_is_registered_before_the_next_drains(site, case):
    each, named = "terraform_data.web[count.index].id", "depends_on = [terraform_data.member]"
    single = pool("db", 1, "", "").replace("count = 1", "").replace("count     = 1", "").replace("[count.index]", "")
    cluster = single.replace("${count.index}", "0") + pool("web", 2, named) + registration("count = 2", each)
    site.module("cluster", IMAGE + cluster)
    site.module("member", 'variable "id" {}\n' + registration("count = 1", "var.id"))
    configs = {
        "keyed record": pool("web", 2) + registration('for_each = toset(["www"])', "terraform_data.web[*].id"),
        "optional record": pool("web", 2) + registration("count = 1", "terraform_data.web[*].id"),
        "module for each": pool("web", 2, "depends_on = [module.member]")
        + f'module "member" {{\nsource = "./member"\ncount = 2\nid = {each}\n}}',
        "beside a single server": 'module "cluster" {\nsource = "./cluster"\ncount = 1\nimage = var.image\n}',
    }
    deploy(site, configs[case])
    (site.directory / "marks").unlink()
    printed, marks = roll(site, "--surge", "0"), site.steps()
    assert "WARNING" not in printed
    assert marks.index("end web-0") < marks.index("registered") < marks.index("start web-1")
    assert marks.count("registered") == 2 and "Applying the rest" not in printed


@pytest.mark.parametrize(
    ("repeat", "index"),
    [('for_each = { "0-80" = 0, "0-443" = 0, "1-80" = 1 }', "each.value"), ("count = 4", "floor(count.index / 2)")],
)
def test_members_under_other_keys_are_refused_before_anything_goes(site, repeat, index):
    # An address stands for the server here, as in a real pool member.
    deploy(site, pool("web", 2) + registration(repeat, f'"ip-${{terraform_data.web[{index}].id}}"'))
    (site.directory / "marks").unlink()
    assert "--allow terraform_data.member" in roll(site, "--surge", "0", code=1)
    assert site.steps() == []
    roll(site, "--surge", "0", "--allow", "terraform_data.member")


def test_a_disk_goes_with_its_own_machine_though_no_gate_names_it(site):
    ids = "[terraform_data.web[count.index].id, terraform_data.disk[count.index].id]"
    deploy(site, pool("web", 2) + block("disk", 2, REPLACED) + block("attached", 2, f"triggers_replace = {ids}"))
    roll(site, "--surge", "0")
    assert site.steps().index("destroyed web-0") < site.steps().index("destroyed disk-1")


def test_two_tiers_keep_their_own_disks_and_members(site):
    def built_on(*blocks):
        return "triggers_replace = [" + ", ".join(f"terraform_data.{it}[count.index].id" for it in blocks) + "]"

    disks = block("data", 2, REPLACED) + block("disk", 2, REPLACED)
    web = pool("web", 2, "", built_on("disk") + "\ndepends_on = [terraform_data.db]")
    member = registration("count = 2", "terraform_data.web[count.index].id")
    site.start("db-1")
    deploy(site, disks + pool("db", 2, "", built_on("data")) + web + member)
    (site.directory / "marks").unlink()
    roll(site, "--surge", "0")
    at = site.steps().index
    assert at("end db-1") < at("destroyed data-1") and at("end web-1") < at("destroyed disk-1")
    assert at("registered") < at("start web-1")


@pytest.mark.parametrize("case", ["two disks each", "fewer attachments"])
def test_disks_that_cannot_be_told_apart_stop_the_roll(site, case):
    ids = '["ip-${terraform_data.web[count.index + 1].id}", terraform_data.disk[count.index].id]'
    configs = {
        "two disks each": block("disk", 4, REPLACED)
        + pool(
            "web", 2, "", "triggers_replace = slice(terraform_data.disk[*].id, count.index * 2, count.index * 2 + 2)"
        ),
        "fewer attachments": pool("web", 3) + block("disk", 2, REPLACED) + block("tie", 2, f"triggers_replace = {ids}"),
    }
    site.start("web-2")
    deploy(site, configs[case])
    assert "--allow terraform_data." in roll(site, "--surge", "0", code=1)
    assert site.steps() == []


def test_members_under_other_keys_stop_a_roll_that_adds_and_removes_servers(site):
    site.start("v1", "v2")
    site.configure(
        IMAGE
        + """
        resource "terraform_data" "web" { for_each = toset([var.image]) }
        resource "lameduck_gate" "web" {
          for_each  = toset([var.image])
          server_id = terraform_data.web[each.key].id
          name      = each.key
          mailbox   = "etcd"
        }
    """
        + registration('for_each = toset(["${var.image}-80"])', "terraform_data.web[var.image].id")
    )
    site.apply()
    assert "has no key of theirs" in roll(site, code=1)

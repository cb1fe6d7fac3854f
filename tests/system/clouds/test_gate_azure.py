"""`gate azure`, with a real agent behind stand-ins, which Microsoft's own clients check."""

import base64
import json
import time

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ResourceNotFoundError
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.resource.resources import ResourceManagementClient

from rig.http import Reply, Server
from rig.wait import until
from standins import azure_manager as names
from standins.azure_manager import Manager, problem

each_kind_of_machine = pytest.mark.parametrize("manager", ["plain", "scale set"], indirect=True)
OWN_USER_DATA = base64.b64encode(b"#cloud-config\nruncmd: [true]\n").decode()


@pytest.fixture
def manager(request, cleanup, azure, lameduck):
    manager = Manager(azure, lameduck.write("console", ""), getattr(request, "param", "") == "scale set")
    manager.user_data = azure.compute["userData"] = OWN_USER_DATA
    lameduck.env |= manager.variables()
    return cleanup.enter_context(manager)


@pytest.fixture
def gate(lameduck, manager):
    def run(*args, instance=None, **variables):
        done = lameduck.run("gate", "azure", "--instance", instance or manager.id, *args, env=variables)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.fixture
def start(start_agent, azure, manager, work, condition):
    def start():
        table = f'metadata_url = "{azure.url}"\nconsole = "{manager.console}"\ninterval = "100ms"'
        agent = start_agent(f"[azure]\n{table}\n{work.step}")
        condition(agent, "azure requests", saying="watching")
        return agent

    return start


@each_kind_of_machine
def test_a_probe_a_drain_and_a_cancel_leave_the_tags_and_the_user_data_as_they_were(start, gate, manager, work):
    work.finish()
    start()
    assert manager.console.read_text() == ""
    assert gate("--probe")[0] == 0 and work.history() == []

    for refusal in (problem(409, "Conflict"), problem(429, "OperationNotAllowed")):
        manager.inject(refusal, when=lambda request: request.method in ("PUT", "PATCH"))
    assert gate("--then", "hold")[0] == 0 and work.history() == ["terminate"]
    assert gate("--cancel")[0] == 0 and work.history() == ["terminate", "undone"]
    assert (manager.tags, manager.user_data) == ({"team": "shop"}, OWN_USER_DATA)


def test_it_outlasts_its_token_and_its_log_address_and_passes_only_until_the_next_boot(
    start, gate, manager, work, lameduck
):
    agent = start()
    first = lameduck.spawn("gate", "azure", "--instance", manager.id)
    work.wait_for("terminate")
    manager.token, manager.signature = "token-2", "signature-2"
    work.finish()
    until(lambda: "poweroff" in manager.tags.get("lameduck.request", ""))
    agent.stop()
    assert first.running
    manager.power = "stopped"
    assert first.wait() == 0 and "signature-" not in first.log()

    assert gate()[0] == 0
    with manager.console.open("a") as console:
        console.write("[    0.000000] Linux version 6.1.0\n")
    code, text = gate()
    assert code == 3 and "off, not drained" in text


def test_only_azures_word_that_this_machine_is_gone_passes(gate, manager, azure):
    other = manager.id.replace(names.SUBSCRIPTION, "0" * 8)
    assert gate(instance=other)[0] == 3
    manager.inject(problem(403, "AuthorizationFailed"), when=lambda request: request.method == "GET")
    assert gate()[0] == 3
    assert gate(instance="web_1")[0] == 2

    # A replacement has the same resource id, and must not be asked.
    old_id, azure.compute["vmId"] = azure.compute["vmId"], "11111111-2222-3333-4444-555555555555"
    assert gate("--server-id", old_id)[0] == 0 and manager.tags == {"team": "shop"}
    manager.exists = False
    assert gate()[0] == 0


def test_a_machine_that_has_moved_is_neither_gone_nor_asked(gate, manager, azure):
    old, manager.id = manager.id, manager.id.replace(f"/{names.GROUP}/", "/other/")
    code, text = gate("--server-id", azure.compute["vmId"], instance=old)
    assert code == 3 and f"has moved to {manager.id}" in text and manager.tags == {"team": "shop"}
    manager.inject(problem(403, "AuthorizationFailed"), when=lambda request: "/other/" in request.path)
    assert gate("--server-id", azure.compute["vmId"], instance=old)[0] == 3
    manager.inject(problem(403, "AccessDenied"), when=lambda request: "ResourceGraph" in request.path)
    assert "whether it has moved" in gate("--server-id", azure.compute["vmId"], instance=old)[1]
    manager.exists = False
    assert gate("--server-id", azure.compute["vmId"], instance=old)[0] == 0


@pytest.mark.parametrize("manager", ["scale set"], indirect=True)
def test_what_the_machine_lacks_is_named(start, gate, manager):
    manager.has_boot_diagnostics = False
    code, text = gate("--probe")
    assert code == 3 and "needs boot diagnostics" in text
    manager.has_boot_diagnostics, manager.user_data = True, base64.b64encode(b'{"ignition": {}}').decode()
    code, text = gate("--probe")
    assert code == 3 and "custom_data" in text and base64.b64decode(manager.user_data) == b'{"ignition": {}}'


def test_credentials_are_found_as_terraform_finds_them(gate, manager, lameduck, cleanup):
    def issue(request):
        if request.headers.get("Metadata") == "true" and request.query["resource"] == manager.url:
            return Reply.json({"access_token": manager.token})
        is_right = request.query["audience"] == "api://AzureADTokenExchange"
        return Reply.json({"value": names.ASSERTION if is_right else ""})

    issuer = cleanup.enter_context(Server(issue))
    az = lameduck.write("bin/az", f"#!/bin/sh\necho '{json.dumps({'accessToken': manager.token})}'", 0o755)
    del lameduck.env["ARM_CLIENT_SECRET"]
    for variables in [
        {"ARM_CLIENT_SECRET_FILE_PATH": str(lameduck.write("secret", names.SECRET + "\r\n", 0o600))},
        {"ARM_USE_OIDC": "true", "ARM_OIDC_TOKEN": names.ASSERTION},
        {"ARM_USE_OIDC": "1", "ACTIONS_ID_TOKEN_REQUEST_URL": issuer.url, "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "job"},
        {"ARM_USE_MSI": "true", "ARM_MSI_ENDPOINT": issuer.url},
        {"PATH": str(az.parent)},
    ]:
        assert gate("--status", **variables)[0] == 0, variables

    # A secret that fails is not followed by another identity, and is not shown.
    code, text = gate("--status", ARM_CLIENT_SECRET="wrong-secret", PATH=str(az.parent))
    assert code == 3 and "wrong-secret" not in text
    for name in ("ARM_CLIENT_CERTIFICATE_PATH", "ARM_ENVIRONMENT"):
        code, text = gate("--status", **{name: "other", "PATH": str(az.parent)})
        assert code == 2 and name in text


def assert_specified(model):
    """Every field of a reply is one that the client's model has."""
    fields = {field._rest_name: name for name, field in model._attr_to_rest_field.items()}
    for key in model:
        value = getattr(model, fields[key])
        for part in value if isinstance(value, list) else [value]:
            if hasattr(part, "_attr_to_rest_field"):
                assert_specified(part)


@each_kind_of_machine
def test_microsofts_clients_make_the_same_calls_and_know_every_field(start, gate, manager, work):
    def calls():
        made = {(it.method, "/" + it.path.lstrip("/")) for it in manager.requests if names.SUBSCRIPTION in it.path}
        manager.requests.clear()
        return made

    class Login:
        def get_token(self, *_, **__):
            return AccessToken(manager.token, int(time.time()) + 3600)

    work.finish()
    start()
    assert gate("--then", "hold")[0] == 0
    gates_calls = calls()

    settings = {"credential": Login(), "subscription_id": names.SUBSCRIPTION, "base_url": manager.url}
    compute, plain = ComputeManagementClient(**settings), {"enforce_https": False}
    if manager.in_scale_set:
        machines, name = compute.virtual_machine_scale_set_vms, (names.GROUP, names.SET, names.MEMBER)
        machine = machines.get(*name, expand="userData", **plain)
        view = machines.get_instance_view(*name, **plain)
        assert machine.properties.user_data == OWN_USER_DATA
        changed = machines.begin_update(*name, machine, polling=False, **plain).result()
    else:
        machines, name = compute.virtual_machines, (names.GROUP, "web_1")
        machine, view = machines.get(*name, **plain), machines.instance_view(*name, **plain)
        patch = {"operation": "Merge", "properties": {"tags": {"a": "b"}}}
        tags = ResourceManagementClient(**settings).tags
        changed = tags.begin_update_at_scope(manager.id, patch, polling=False, **plain).result()
        assert changed.properties.tags == {"team": "shop", "a": "b"}
    log = machines.retrieve_boot_diagnostics_data(*name, **plain)
    for model in (machine, view, log, changed):
        assert_specified(model)
    assert (
        machine.properties.vm_id and view.statuses[1].code == "PowerState/running" and log.serial_console_log_blob_uri
    )
    assert calls() == gates_calls

    manager.exists = False
    with pytest.raises(ResourceNotFoundError):
        machines.get(*name, **plain)


def test_a_missing_serial_log_is_not_silence(start, gate, manager):
    start()
    manager.inject(Reply(404), times=None, when=lambda request: request.path == "/serial.log")
    code, output = gate("--if-silent", "proceed", "--ack-timeout", "1s", "--timeout", "5s")
    assert code == 3 and "no serial log" in output


def test_a_machine_that_no_longer_takes_requests_still_reports_its_undo(start, gate, manager, work):
    work.finish()
    agent = start()
    assert gate("--then", "hold")[0] == 0
    agent.reconfigure(agent.config.read_text().replace("[azure]", "[azure]\ngate = false"))
    agent.cli("undrain", check=True)
    until(lambda: '"restored"' in manager.console.read_text())


def test_a_boot_on_the_console_voids_the_gates_own_drained(start, manager, work, lameduck):
    work.finish()
    agent = start()
    waiting = lameduck.spawn("gate", "azure", "--instance", manager.id)
    until(lambda: "poweroff" in manager.tags.get("lameduck.request", ""))
    agent.kill9()
    with manager.console.open("a") as console:
        console.write("[    0.000000] Linux version 6.1.0\n")
    until(lambda: "poweroff" not in manager.tags["lameduck.request"])
    manager.power = "stopped"
    assert waiting.wait() == 3


@pytest.mark.parametrize(("call", "number"), [("web_1", 1), ("instanceView", 1), ("web_1", 2)])
def test_one_not_found_neither_passes_nor_fails_a_machine_that_exists(start, manager, gate, work, call, number):
    def is_that_call(request):
        return request.path.endswith(call) and sum(it.path.endswith(call) for it in manager.requests) == number

    start()
    work.finish()
    manager.inject(problem(404, "ResourceNotFound"), when=is_that_call)
    code, text = gate("--then", "hold")
    assert (code, work.history()) == (0, ["terminate"]) and "does not find the machine" in text

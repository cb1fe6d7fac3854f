"""`active_directory`, with the real adcli against Samba as domain controller."""

import socket

import pytest

from rig import tools
from rig.last_step import WITNESS, drain_and_count, example, run, step, wait_for_detail
from rig.servers.samba import ADMIN_PASSWORD, DOMAIN, Samba

TERMINATE = ("--kind", "terminate")
ADMIN = 'user = "Administrator", password_file = "password"'


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    with Samba(tmp_path_factory.mktemp("samba")) as server:
        yield server


@pytest.fixture
def samba(controller, lameduck):
    lameduck.env["PATH"] = f"{controller.bin}:{tools.SYSTEM_PATH}"
    lameduck.write("password", f"{ADMIN_PASSWORD}\r\n", 0o600)
    return controller


def config(keys, *more):
    return step(f'active_directory = {{ domain = "{DOMAIN}", {keys} }}', *more)


@pytest.mark.slow
def test_the_example_deletes_the_account_only_on_terminate(lameduck, samba):
    samba.tool("computer", "create", "win-1")
    text = example("active-directory.toml", {"svc-unjoin": "Administrator", "/etc/lameduck/unjoin.": ""})
    assert run(lameduck, text, "--kind", "reboot")[0] == "skipped"
    lameduck.run("run", "--dry-run", *TERMINATE, "-c", lameduck.config(text), check=True)
    assert run(lameduck, text, *TERMINATE) == ("done", f"deleted win-1 from {DOMAIN}")
    assert "win-1" not in samba.computers()
    assert run(lameduck, text + "missing_ok = true", *TERMINATE) == ("done", f"{DOMAIN} has no win-1")


@pytest.mark.slow
def test_it_finds_this_machine_and_takes_a_kerberos_ticket(lameduck, samba, tmp_path):
    host = socket.gethostname()
    account = samba.join(host if "." in host else f"{host}.{DOMAIN}")
    text, env = config("missing_ok = false"), {"KRB5CCNAME": f"FILE:{tmp_path}/ticket"}
    assert "run kinit" in run(lameduck, text, *TERMINATE, env=env)[1]
    samba.log_in(tmp_path / "ticket")
    assert run(lameduck, text, *TERMINATE, env=env)[0] == "done"
    assert account not in samba.computers()


@pytest.mark.slow
def test_a_wrong_name_password_or_right_fails_at_once(lameduck, samba):
    samba.tool("computer", "create", "kept")
    samba.tool("user", "create", "intern", "Intern-password-1")
    lameduck.write("intern", "Intern-password-1")
    for keys, expected in [
        (f'computer = "typo", {ADMIN}', 'has no computer account "typo"; correct `computer`'),
        ('computer = "kept", user = "Administrator", password_file = "intern"', "refused the credentials; check"),
        ('computer = "kept", user = "intern", password_file = "intern"', 'grant the user "Delete Computer objects"'),
    ]:
        state, detail = run(lameduck, config(keys), *TERMINATE)
        assert state == "failed"
        assert DOMAIN in detail and expected in detail and "Intern-password" not in detail
    assert "kept" in samba.computers()


@pytest.mark.slow
def test_an_account_that_was_created_anew_is_deleted_again(start_agent, lameduck, samba):
    keys = f'computer = "back", user = "Administrator", password_file = "{lameduck.directory}/password"'
    agent = start_agent(config(keys) + WITNESS, env={"PATH": lameduck.env["PATH"]})
    for count in (1, 2):
        samba.tool("computer", "create", "back")
        assert [drain_and_count(agent, *TERMINATE) for _ in range(2)] == [count, count]
        assert "back" not in samba.computers()


@pytest.mark.slow
def test_it_waits_for_a_controller_that_is_down(start_agent, lameduck, samba):
    samba.tool("computer", "create", "late")
    keys = f'computer = "late", user = "Administrator", password_file = "{lameduck.directory}/password"'
    agent = start_agent(config(keys), env={"PATH": lameduck.env["PATH"]})
    samba.stop()
    try:
        agent.cli("drain", *TERMINATE, "--no-wait", check=True)
        assert "check `domain`" in wait_for_detail(agent, f"cannot reach {DOMAIN}")["detail"]
    finally:
        samba.start()
    agent.wait_for_state("drained")
    assert "late" not in samba.computers()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('computer = "web-*"', "must be a host name"),
        ('computer = "--help"', "must be a host name"),
        ('user = "admin"', "`user` and `password_file` go together"),
        ('computer = "web-1"', "`adcli` is not on the PATH"),
    ],
)
def test_what_cannot_work_is_a_config_error(lameduck, keys, expected):
    done = lameduck.run("check", "-c", lameduck.config(config(keys)), env={"PATH": str(lameduck.home)})
    assert done.returncode == 2
    assert expected in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("own_name", ["web-production-01", f"web-production-01.{DOMAIN}", "WEB-PRODUCTION-$"])
def test_an_account_whose_name_was_cut_goes_only_for_the_machine_that_joined_with_it(lameduck, samba, own_name):
    account = samba.join(f"web-production-01.{DOMAIN}")
    state, detail = run(lameduck, config(f'computer = "web-production-02.{DOMAIN}", {ADMIN}'), *TERMINATE)
    assert state == "failed" and f"its dNSHostName is web-production-01.{DOMAIN}" in detail
    assert account in samba.computers()
    assert run(lameduck, config(f'computer = "{own_name}", {ADMIN}'), *TERMINATE)[0] == "done"
    assert account not in samba.computers()


@pytest.mark.slow
def test_a_namesake_in_another_dns_domain_keeps_its_account(lameduck, samba):
    account = samba.join(socket.gethostname().split(".")[0] + ".elsewhere.example")
    state, detail = run(lameduck, config(ADMIN), *TERMINATE)
    assert state == "failed" and "may be another machine's" in detail
    samba.tool("computer", "delete", account)


@pytest.mark.slow
def test_a_controller_that_lacks_the_account_does_not_prove_it_deleted(lameduck, samba, cleanup, tmp_path_factory):
    lagging, folder = cleanup.enter_context(Samba(tmp_path_factory.mktemp("lagging"))), tmp_path_factory.mktemp("bin")
    samba.tool("computer", "create", "fresh")
    # Plays DNS, which names the first controller only once.
    choose = f'mkdir {folder}/asked 2>/dev/null && exec {samba.bin}/adcli "$@"\nexec {lagging.bin}/adcli "$@"'
    (folder / "adcli").write_text(f"#!/bin/sh\n{choose}\n")
    (folder / "adcli").chmod(0o755)
    env = {"PATH": f"{folder}:{tools.SYSTEM_PATH}"}
    assert run(lameduck, config(f'computer = "fresh", {ADMIN}'), *TERMINATE, env=env)[0] == "failed"
    assert "fresh" in samba.computers()


@pytest.mark.slow
def test_nor_does_a_user_who_cannot_see_it(start_agent, lameduck, samba):
    samba.tool("computer", "create", "hidden")
    for user in ("reader", "blind"):
        samba.tool("user", "create", user, ADMIN_PASSWORD)
    sid = samba.tool("user", "show", "blind").split("objectSid:")[1].split()[0]
    account = "CN=hidden,CN=Computers,DC=corp,DC=example,DC=com"
    samba.tool("dsacl", "set", f"--objectdn={account}", f"--sddl=(D;;RPLCLORC;;;{sid})")
    password = lameduck.write("password", ADMIN_PASSWORD, 0o600)
    text = config(f'computer = "hidden", user = "reader", password_file = "{password}"')
    agent = start_agent(text, env={"PATH": lameduck.env["PATH"]})
    assert agent.cli("drain", *TERMINATE).returncode == 1
    agent.reconfigure(text.replace('"reader"', '"blind"'))
    assert agent.cli("drain", *TERMINATE).returncode == 1
    assert "has no computer account" in agent.status()["run"]["steps"][0]["detail"]
    # Without `controller`, an account that is missing after a refusal may only not have replicated.
    agent.reconfigure(text)
    assert agent.cli("drain", *TERMINATE).returncode == 1
    samba.tool("computer", "delete", "hidden")
    assert agent.cli("drain", *TERMINATE).returncode == 1

"""`lameduck init` on a guest, whose programs the test knows. Real services are in hosts/test_containers.py."""

import json
import subprocess
import tomllib

import pytest

from rig import binary, tools

UNIT = "[Service]\nExecStart=/opt/{name} --listen {address} true\n"


def start_lookalike(guest, name, address):
    """A program of that name that listens, in a unit of its own."""
    guest.run(f"cp /usr/bin/systemd-socket-activate /opt/{name}")
    guest.write(f"/etc/systemd/system/my-{name}.service", UNIT.format(name=name, address=address))
    guest.run(f"systemctl start my-{name}")


def test_it_drafts_what_it_found_in_order_names_the_rest_and_never_overwrites(guest):
    guest.copy_in(binary.path(), "/usr/local/bin/lameduck")
    guest.run("lameduck init >/root/empty.toml && lameduck check --strict -c /root/empty.toml")
    for name, address in [
        ("etcd", "10.0.2.15:2379"),
        ("patroni", "127.0.0.1:8018"),
        ("nginx", "0.0.0.0:443"),
        ("gitlab-runner", "127.0.0.1:9252"),
        ("vault", "0.0.0.0:8200"),
        ("billing", "0.0.0.0:7000"),
        ("postgres", "0.0.0.0:5433"),
    ]:
        start_lookalike(guest, name, address)
    guest.run("systemd-run --unit second-etcd /opt/etcd --listen 0.0.0.0:4001 true")
    guest.run("systemd-run --unit second-nginx /opt/nginx --listen 127.0.0.1:8443 true")
    guest.run("systemd-run --unit api --socket-property ListenStream=9000 sleep 999")
    guest.run("mkdir /run/dmi && echo 'Amazon EC2' >/run/dmi/sys_vendor && mount --bind /run/dmi /sys/class/dmi/id")

    printed = guest.run("lameduck init && test ! -e /etc/lameduck").stdout
    said = guest.run("lameduck init --write").stdout
    assert guest.read("/etc/lameduck/config.toml") == printed
    guest.run("lameduck check --strict")
    config = tomllib.loads(printed)
    steps = {step["name"]: step for step in config["step"]}
    order = ["stop-gitlab-runner", "fail-health-check", "stop-nginx", "patroni-hands-over", "etcd-hands-over"]
    assert [name for name in steps if name in order] == order and config["aws"] == {}
    assert steps["requests-end"]["connections"]["port"] == [443]
    assert steps["stop-nginx"]["stop_units"] == ["my-nginx.service"]
    assert steps["patroni-hands-over"]["patroni"] == {"address": "http://127.0.0.1:8018"}
    assert steps["etcd-hands-over"]["etcd"] == {"address": "http://10.0.2.15:2379"}
    for note in [
        "Not drained: billing (my-billing.service) on port 7000",
        "Not drained: postgres (my-postgres.service) on port 5433",
        "etcd (second-etcd.service) on port 4001",
        "Not drained: nginx (second-nginx.service)",
        "a socket unit of systemd on port 9000",
        "steps for vault are turned off",
        "listen 8099",
    ]:
        assert note in said

    guest.write("/etc/lameduck/config.toml", "# mine")
    assert guest.run("lameduck init --write", check=False).returncode == 2
    assert guest.read("/etc/lameduck/config.toml") == "# mine"


def test_a_unit_that_has_only_left_a_program_behind_is_not_taken_for_its_own(guest):
    guest.copy_in(binary.path(), "/usr/local/bin/lameduck")
    guest.write("/opt/boot", "(/opt/gitlab-runner infinity &)\nexec sleep infinity\n")
    guest.run("cp /bin/sleep /opt/gitlab-runner && systemd-run --unit boot --property KillMode=process sh /opt/boot")
    draft = guest.run("until pgrep -x gitlab-runner >/dev/null; do sleep 0.2; done; lameduck init").stdout
    assert "Not drained: gitlab-runner (boot.service)" in draft and "stop_units" not in draft


def test_vaults_agent_is_no_vault_server(guest):
    guest.copy_in(binary.path(), "/usr/local/bin/lameduck")
    guest.write("/opt/agent", "sleep infinity\nexit\n")
    guest.run("cp /bin/dash /opt/vault && systemd-run --working-directory=/opt /opt/vault agent && sleep 1")
    assert "vault" not in guest.run("pgrep -x vault >/dev/null && lameduck init 2>&1").stdout.lower()


def draft_beside_valkey(lameduck, address, set_up=""):
    """What `init` drafts in namespaces of its own, where `set_up` has Valkey's pid in `$!`."""
    script = f"""
        ip link set lo up
        valkey-server --bind {address} >/dev/null &
        {set_up}
        until valkey-cli -h {address} ping >/dev/null; do sleep 0.1; done
        {binary.path()} init
    """
    isolated = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c", script]
    env = lameduck.env | {"PATH": f"{lameduck.directory}:{tools.PATH}"}
    return subprocess.run(isolated, env=env, cwd=lameduck.directory, capture_output=True, text=True, timeout=60).stdout


@pytest.mark.slow
def test_a_server_on_another_loopback_address_is_asked_there(lameduck):
    assert "valkey-cli -h 127.0.0.2 -p 6379" in draft_beside_valkey(lameduck, "127.0.0.2")


@pytest.mark.slow
def test_the_container_of_a_server_that_has_to_hand_over_is_not_stopped(lameduck):
    """Docker's client is a stand-in, which lists Valkey as a container on the host's network."""
    state = {"Status": "running", "Pid": "PID", "ExitCode": 0}
    inspected = json.dumps([{"Name": "/cache", "State": state, "Config": {}, "HostConfig": {}, "NetworkSettings": {}}])
    lameduck.write("inspected", inspected.replace('"PID"', "PID"))
    lameduck.write("docker", '#!/bin/sh\nif [ "$1" = ps ]; then echo cache; else cat inspected; fi', 0o755)
    set_up = 'sed -i "s/PID/$!/" inspected; cp /bin/sleep dockerd; ./dockerd 100 &'
    steps = tomllib.loads(draft_beside_valkey(lameduck, "127.0.0.1", set_up))["step"]
    assert [step["name"] for step in steps] == ["valkey-hands-over", "valkey-saves"]

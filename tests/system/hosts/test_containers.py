"""`container`, and `connections` on a published port, with real Docker and Podman."""

import json

import pytest

from rig import container_image
from rig.guest import hosts
from rig.last_step import step
from rig.wait import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# Needs longer to stop than the 10 s after which both engines would kill it.
SLOW_SERVER = "trap '/busybox sleep 12; exit' TERM; /busybox httpd -f -p 80 & wait"
CLIENT = "systemd-run --unit=client bash -c 'exec 3<>/dev/tcp/10.0.2.15/8080; sleep 9999'"


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_published_port_is_waited_for_and_a_container_stops_cleanly_or_fails(start_guest, tmp_path, engine):
    guest = start_guest(host=hosts.CONTAINER_HOST)

    def sh(command):
        return guest.run(command, timeout=300).stdout.strip()

    def state(name):
        return sh(f"{engine} inspect --format '{{{{.State.Status}}}} {{{{.State.ExitCode}}}}' {name}")

    def steps():
        return json.loads(sh("lameduck status --json"))["run"]["steps"]

    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    sh(f"{engine} load --input /root/image.tar")
    sh(f'{engine} run --detach --name web --publish 8080:80 {container_image.NAME} /busybox sh -c "{SLOW_SERVER}"')
    sh(f"{engine} run --detach --name newer {container_image.NAME} /busybox sleep 9999")
    guest.install_lameduck()
    draft = sh("lameduck init")
    assert f'name = ["newer","web"], engine = "{engine}"' in draft and "port = [80, 8080]" in draft
    sh(f"{engine} kill newer && {engine} rm --force newer")

    stop = f'[[step]]\nname = "stop"\ncontainer = {{ name = "web", engine = "{engine}" }}\n'
    guest.write("/etc/lameduck/config.toml", step("connections = { port = 8080 }") + stop)
    sh(f"systemctl reload lameduck && {CLIENT} && sleep 2 && lameduck drain --no-wait")
    # The kernel forwards it, so the host has no socket for it.
    assert sh("ss -Htn state established 'sport = :8080'") == ""
    until(lambda: "1 connection on port 8080" in steps()[0]["detail"], 120, interval=1)
    sh("systemctl stop client && lameduck drain")
    assert state("web") in ("exited 0", "exited 143")
    sh("lameduck undrain")
    assert state("web").startswith("running")
    assert "conmon" not in sh("systemd-cgls --unit lameduck.service")

    prefix = sh(f"{engine} inspect --format '{{{{.Id}}}}' web")[:2]
    guest.write("/etc/lameduck/config.toml", stop.replace('"web"', f'"{prefix}"'))
    sh("systemctl reload lameduck; ! lameduck drain")
    assert f"there is no container {prefix}" in steps()[0]["detail"] and state("web").startswith("running")
    sh("lameduck undrain")

    for name, flag in [("deaf", ""), ("fleeting", "--rm")]:
        sh(f"{engine} run --detach {flag} --name {name} {container_image.NAME} /busybox sleep 9999")
        guest.write("/etc/lameduck/config.toml", stop.replace('"web"', f'"{name}", kill_after = "3s"'))
        sh("systemctl reload lameduck && ! lameduck drain && ! lameduck drain")
        assert f"{name} had to be killed" in steps()[0]["detail"]
        sh("lameduck undrain")
    assert state("deaf").startswith("running")

    worker = f"{container_image.NAME} /busybox sh -c 'trap \"/busybox sleep 60\" TERM; /busybox sleep 9999 & wait'"
    guest.write("/etc/lameduck/config.toml", stop.replace('"web"', '"starved"'))
    sh(f"{engine} run --detach --rm --name starved {worker} && systemctl reload lameduck && lameduck drain --no-wait")
    sh(f"until pgrep -f 'sleep 6[0]$'; do sleep 1; done; kill -9 $({engine} inspect -f '{{{{.State.Pid}}}}' starved)")
    assert "starved had to be killed" in sh("! lameduck drain 2>&1 && lameduck undrain")

    kill = f'[[step]]\nname = "kill"\nrun = "{engine} stop -t 1 deaf"\n'
    guest.write("/etc/lameduck/config.toml", kill + stop.replace('"web"', '"deaf"'))
    sh("systemctl reload lameduck && ! lameduck drain")
    assert "deaf was killed during the drain" in steps()[1]["detail"]
    sh("lameduck undrain")
    guest.write("/etc/lameduck/config.toml", stop.replace('"web"', '"deaf"'))
    sh("systemctl reload lameduck && lameduck drain")


def test_what_docker_hides_or_would_not_bring_back_is_no_pass(start_guest, tmp_path):
    guest = start_guest(host=hosts.CONTAINER_HOST)
    server = f"{container_image.NAME} /busybox sh -c 'trap exit TERM; /busybox httpd -f -p 80 & wait'"

    def sh(command):
        return guest.run(command, timeout=300).stdout.strip()

    def failure(config, command="drain"):
        guest.write("/etc/lameduck/config.toml", config)
        return sh(f"systemctl reload lameduck && ! lameduck {command} 2>&1 && lameduck undrain")

    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    guest.install_lameduck()
    guest.write("/etc/nginx/conf.d/front.conf", "server { listen 10.0.2.15:8080; client_header_timeout 600s; }")
    sh("docker load --input /root/image.tar && systemctl reload nginx")
    sh(f"docker run --detach --rm --name web --publish 127.0.0.1:8080:80 {server} && {CLIENT}")
    assert "1 connection on port 8080" in failure(step("connections = { port = 8080 }", 'timeout = "20s"'))
    assert "web has --rm" in failure(step('container = { name = "web" }'), "rehearse")
    assert sh("docker ps --format '{{.Names}}'") == "web"

    # The proxy's socket outlives the container's.
    sh("systemctl stop client")
    slow = "exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET /big HTTP/1.0\\r\\n\\r\\n' >&3; sleep 9999"
    guest.write("/root/download", slow)
    sh("docker exec web /busybox dd if=/dev/zero of=/big bs=1k count=600")
    sh("systemd-run --unit=slow bash /root/download")
    assert "on port 8080" in failure(step("connections = { port = 8080 }", 'timeout = "20s"'))
    sh(f"systemctl stop slow && systemd-run --unit=worker docker run --rm --name worker {server}")
    until(lambda: "worker" in sh("docker ps"), 120, interval=1)
    assert 'stop_units = ["worker.service"]' in sh("lameduck init")
    guest.write("/root/wrapper", f"docker run --rm --name wrapped {server}\nexit\n")
    sh(f"docker tag {container_image.NAME} other && systemd-run --unit=wrapper sh /root/wrapper")
    sh("systemd-run --unit=nameless docker run --rm other /busybox sleep 9999")
    until(lambda: len(sh("docker ps --quiet").split()) == 4, 120, interval=1)
    draft = sh("lameduck init")
    assert 'stop_units = ["nameless.service","worker.service"]' in draft and "Not drained: wrapper.service" in draft
    draft = sh("docker run --detach --name twin other /busybox sleep 9999 && lameduck init")
    assert '"twin"' in draft and "Not drained: nameless.service" in draft
    deaf = f"docker run --rm --name deaf {container_image.NAME} /busybox sleep 9999"
    sh(f"systemd-run --unit=deaf --property ExecStop='/usr/bin/docker stop -t 1 deaf' {deaf}")
    until(lambda: "deaf" in sh("docker ps"), 120, interval=1)
    assert "deaf.service was killed" in failure(step('stop_units = ["deaf"]'))

    sh("docker swarm init --advertise-addr 10.0.2.15")
    sh(f"docker service create --quiet --no-resolve-image --name shop --publish 8081:80 {server}")
    task, draft = sh("docker ps --filter name=shop --format '{{.Names}}'"), sh("lameduck init")
    assert "the containers of Swarm" in draft and task not in draft
    assert "Swarm runs shop" in failure(step(f'container = {{ name = "{task}" }}'))
    assert "as for Swarm" in failure(step("connections = { port = 8081 }", 'timeout = "20s"'))

    engine = '[[step]]\nname = "engine"\nstop_units = ["docker.socket", "docker.service"]\n'
    guest.write("/etc/lameduck/config.toml", step('container = { name = "web" }') + engine)
    sh("docker swarm leave --force && systemctl reload lameduck && lameduck drain && lameduck drain")


def test_the_guard_holds_a_podman_container_that_is_always_restarted(start_guest, tmp_path):
    guest = start_guest(host=hosts.CONTAINER_HOST)
    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    guest.install_lameduck(step('run = "sleep 8; echo drained >/dev/ttyS1"'))
    script = "trap 'echo container stopped >/dev/ttyS1; exit' TERM; /busybox sleep 9999 & wait"
    run = f"podman run --detach --restart always --network none --device /dev/ttyS1 {container_image.NAME}"
    guest.run(f'podman load --input /root/image.tar && {run} /busybox sh -c "{script}"', timeout=300)
    guest.spawn("systemctl start poweroff.target")
    guest.wait_off(120)
    assert guest.evidence.texts() == ["drained", "container stopped"]


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_retry_or_an_undo_leaves_a_container_to_its_work(start_guest, tmp_path, engine):
    guest = start_guest(host=hosts.CONTAINER_HOST)

    def sh(command):
        return guest.run(command, timeout=300).stdout.strip()

    def running():
        return sorted(sh(f"{engine} ps --filter status=running --format '{{{{.Names}}}}'").split())

    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    web = "trap exit TERM; /busybox sleep 9999 & wait"
    work = "until test -e /out/go; do /busybox sleep 1; done; echo finished >>/out/log"
    worker = f"trap 'echo term >>/out/log' TERM; /busybox sleep 9999 & wait; {work}"
    start = f"{engine} run --detach --network none --volume /root/out:/out"
    sh(f"mkdir /root/out && {engine} load --input /root/image.tar")
    for name, script in [("web", web), ("worker", worker)]:
        sh(f'{start} --name {name} {container_image.NAME} /busybox sh -c "{script}"')
    stop = step(f'container = {{ name = ["web", "worker"], engine = "{engine}" }}')
    guest.install_lameduck(f'timeout = "15m"\nundo_timeout = "40s"\n{stop}')
    drain = "lameduck drain --no-wait; until grep term /root/out/log; do sleep 1; done; sleep 3"
    sh(f"{drain}; systemctl restart lameduck; sleep 10; ! lameduck undrain")
    assert "web" in running()
    sh("touch /root/out/go; lameduck undrain")
    assert sh("cat /root/out/log").split() == ["term", "finished"] and running() == ["web", "worker"]

    # One that has been started since is not the one that was stopping.
    sh(f"rm /root/out/*; {drain}; lameduck uninstall; {engine} kill worker")
    sh(f"{engine} wait worker && {engine} start worker && /root/lameduck install && lameduck undrain")
    assert sh("cat /root/out/log") == "term" and running() == ["web", "worker"]


@pytest.mark.parametrize("is_named", [True, False])
def test_the_draft_does_not_pass_a_unit_that_leaves_its_container_running(start_guest, tmp_path, is_named):
    guest = start_guest(host=hosts.CONTAINER_HOST)
    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    guest.install_lameduck()
    create = f"docker create --tty --network none --name web {container_image.NAME}"
    guest.run(f"systemctl stop nginx && docker load --input /root/image.tar && {create}", timeout=300)
    client = "start --attach web" if is_named else f"run --sig-proxy=false --network none {container_image.NAME}"
    guest.run(f"systemd-run --unit=web docker {client}")
    until(lambda: guest.run("docker ps --quiet").stdout, 120, interval=1)
    draft = guest.run("lameduck init", timeout=120).stdout.replace('"1m"', '"20s"')
    engine = '[[step]]\nname = "engine"\nstop_units = ["docker.socket", "docker.service"]\n'
    guest.write("/etc/lameduck/config.toml", draft + engine)
    failed = guest.run("systemctl reload lameduck && ! lameduck drain 2>&1", timeout=300).stdout
    assert "containers-have-ended" in failed and "ran out of time" in failed
    guest.run("docker kill $(docker ps --quiet) && lameduck drain && lameduck drain", timeout=300)
    guest.run("systemctl start docker && docker start web && ! lameduck drain", timeout=300)


def test_podman_is_given_the_time_of_the_retry_and_no_signal_by_an_undo(start_guest, tmp_path):
    guest = start_guest(host=hosts.CONTAINER_HOST)

    def sh(command):
        return guest.run(command, timeout=300).stdout.strip()

    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    script = "trap 'echo term' TERM; until test -e /go; do /busybox sleep 1; done"
    start = f'podman run --detach --network none --name worker {container_image.NAME} /busybox sh -c "{script}"'
    text = step('container = { name = "worker", engine = "podman", kill_after = "20s" }')
    guest.install_lameduck(text)
    sh(f"podman load --input /root/image.tar && {start} && podman pause worker")
    sh("! lameduck drain && podman unpause worker && lameduck undrain")
    assert sh("podman logs worker") == ""

    sh("lameduck drain --no-wait; until podman logs worker | grep term; do sleep 1; done; lameduck uninstall")
    guest.write("/etc/lameduck/config.toml", text.replace('"20s"', '"4m"'))
    sh("sleep 20; /root/lameduck install && lameduck drain --no-wait && sleep 15")
    sh("touch /proc/$(podman inspect --format '{{.State.Pid}}' worker)/root/go && lameduck drain")
    assert sh("podman logs worker") == "term"


def test_the_draft_knows_podmans_container_by_its_unit(start_guest, tmp_path):
    guest = start_guest(host=hosts.CONTAINER_HOST)
    guest.copy_in(container_image.write(tmp_path / "image.tar"), "/root/image.tar")
    guest.install_lameduck()
    run = f"/usr/bin/podman run --sig-proxy=false --network none {container_image.NAME}"
    unit = f"[Service]\nEnvironment=PODMAN_SYSTEMD_UNIT=%n\nKillMode=process\nExecStart={run}\n"
    guest.write("/etc/systemd/system/web.service", unit)
    start = "systemctl restart web && until podman ps --quiet | grep .; do sleep 1; done"
    guest.run(f"systemctl stop nginx && podman load --input /root/image.tar && {start}", timeout=300)
    guest.write("/etc/lameduck/config.toml", guest.run("lameduck init", timeout=120).stdout.replace('"1m"', '"20s"'))
    guest.run(f"podman rm --force --all --time 0 && {start} && systemctl reload lameduck", timeout=300)
    assert "containers-have-ended: ran out of time" in guest.run("! lameduck drain 2>&1", timeout=300).stdout
    guest.run("podman rm --force --all --time 0 && lameduck drain", timeout=300)

"""The packages installed, upgraded and removed on real guests."""

import subprocess

import pytest

from rig import tools
from rig.wait import until

CONFIG = """
[[step]]
name = "first"
run = "echo first >/dev/ttyS1"

[[step]]
name = "held"
run = "echo held >/dev/ttyS1; cat /run/go; echo released >/dev/ttyS1"
"""
LEFTOVERS = "find /etc /usr /var/lib /run -ignore_readdir_race -name '*lameduck*' -not -path '/run/systemd/units/*'"
PID = "systemctl show --value -p MainPID lameduck"
# Each install, upgrade and removal has systemd read its units again, which is slow under emulation.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="session")
def debs(build, dist):
    return [next(folder.glob("*.deb")) for folder in (dist, build("--revision", "2"))]


def prepare(guest, debs):
    guest.write("/etc/lameduck/config.toml", CONFIG)
    for name, deb in zip(["old", "new"], debs, strict=False):
        guest.copy_in(deb, f"/root/{name}.deb")


def dpkg(guest, arguments):
    done = guest.run(f"dpkg {arguments}", timeout=200)
    print(done.stdout, done.stderr)
    return done.stdout + done.stderr


def wait_forgotten(guest):
    """systemd drops a stopped unit, and logind a released lock, in their own time."""
    listing = "systemctl list-units --all && systemd-inhibit --list"
    until(lambda: "lameduck" not in guest.run(listing).stdout, 120, "the units and the lock to go", interval=2)


def test_an_upgrade_during_a_shutdown_keeps_the_lock_and_resumes_the_run(guest, debs, protected):
    prepare(guest, debs)
    guest.run("mkfifo /run/go")
    dpkg(guest, "-i /root/old.deb")
    protected(guest)
    guest.press_power_button()
    guest.evidence.wait_for("held")
    run, pid = protected(guest)["run"]["run"], guest.run(PID).stdout

    dpkg(guest, "-i /root/new.deb")
    guest.evidence.wait_for("held", count=2)
    # logind would have gone on at the first moment without the lock, and cannot grant one again.
    assert guest.run("systemctl is-system-running").stdout == "running\n"
    assert protected(guest)["run"]["run"] == run
    assert guest.run(PID).stdout != pid
    assert guest.run(f"readlink /proc/$({PID})/exe").stdout == "/usr/bin/lameduck\n"
    assert guest.read("/etc/lameduck/config.toml") == CONFIG

    guest.spawn(": >/run/go")
    guest.wait_off()
    assert guest.evidence.texts() == ["first", "held", "held", "released"]


def test_install_upgrade_and_removal_never_drain_and_a_purge_leaves_nothing(guest, debs, protected):
    prepare(guest, debs)
    dpkg(guest, "-i /root/old.deb")
    protected(guest)

    # The old agent is better than none.
    pid = guest.run(PID).stdout
    guest.write("/etc/lameduck/conf.d/typo.toml", "timeot = 1\n")
    assert "has not taken over" in dpkg(guest, "-i /root/new.deb")
    assert guest.run(PID).stdout == pid
    guest.run("rm /etc/lameduck/conf.d/typo.toml")

    dpkg(guest, "--remove lameduck")
    wait_forgotten(guest)
    assert guest.read("/etc/lameduck/config.toml") == CONFIG

    dpkg(guest, "-i /root/new.deb")
    assert protected(guest)["run"] is None
    dpkg(guest, "--purge lameduck")
    assert guest.run(LEFTOVERS).stdout == ""
    assert guest.evidence.texts() == []


def test_the_released_binary_protects_systemd_247(start_guest, dist, protected):
    guest = start_guest(247)
    prepare(guest, dist.glob("*.deb"))
    guest.run("touch /run/go")
    dpkg(guest, "-i /root/old.deb")
    protected(guest)

    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["first", "held", "released"]


def test_an_image_builder_gets_enabled_units_and_no_agent(guest, dist):
    prepare(guest, dist.glob("*.deb"))
    guest.write("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
    dpkg(guest, "-i /root/old.deb")

    units = "lameduck lameduck-guard"
    assert guest.run(f"systemctl is-enabled {units}").stdout.split() == ["enabled"] * 2
    assert guest.run(f"systemctl is-active {units}", check=False).stdout.split() == ["inactive"] * 2


def test_a_package_leaves_an_earlier_copy_in_charge(guest, dist, protected):
    guest.install_lameduck(CONFIG)
    pid = guest.run(PID).stdout
    prepare(guest, dist.glob("*.deb"))
    assert "stays in use" in dpkg(guest, "-i /root/old.deb")

    dpkg(guest, "--purge lameduck")
    assert protected(guest)["run"] is None
    assert (guest.run(PID).stdout, guest.read("/etc/lameduck/config.toml")) == (pid, CONFIG)


def test_the_rpm_scripts_start_restart_and_stop_the_agent(guest, dist, protected, tmp_path):
    """The guests have no rpm, so the scripts that it extracts are run in its order and with its arguments."""
    prepare(guest, dist.glob("*.deb"))
    guest.run("dpkg-deb --fsys-tarfile /root/old.deb | tar -x -C / ./usr/bin ./usr/lib", timeout=200)

    def script(tag, versions_left):
        query = ["--dbpath", tmp_path, "--query", "--package", *dist.glob("*.rpm"), "--queryformat", f"%{{{tag}}}"]
        text = subprocess.check_output([tools.program("rpm"), *query])
        guest.run(f"sh -s {versions_left}", stdin=text, timeout=200)

    script("POSTIN", 1)
    protected(guest)
    pid = guest.run(PID).stdout

    script("POSTIN", 2)
    script("PREUN", 1)
    script("POSTUN", 1)
    assert protected(guest)["run"] is None
    assert guest.run(PID).stdout != pid

    script("PREUN", 0)
    script("POSTUN", 0)
    assert guest.run("find /etc/systemd /run/systemd/logind.conf.d -name '*lameduck*'").stdout == ""
    until(lambda: "lameduck" not in guest.run("systemd-inhibit --list").stdout, what="the lock to go", interval=2)
    assert guest.evidence.texts() == []

"""`install` and `uninstall`."""

import filecmp
import json

import pytest

from rig import binary
from rig.paths import PROJECT

UNITS = ["lameduck.service", "lameduck-guard.service"]


@pytest.fixture
def image(tmp_path):
    (tmp_path / "image").mkdir()
    return tmp_path / "image"


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_symlink() or path.is_file())


def test_an_image_gets_the_binary_and_enabled_units_and_loses_them_again(lameduck, image):
    lameduck.write("image/etc/lameduck/config.toml", '[[step]]\nname = "a"\nrun = ["/only/in/the/image"]\n')
    lameduck.run("install", "--root", image, check=True)
    assert filecmp.cmp(image / "usr/local/bin/lameduck", binary.path(), shallow=False)
    for unit in UNITS:
        source = (PROJECT / "systemd" / unit).read_text()
        assert (image / "etc/systemd/system" / unit).read_text() == source.replace("/usr/bin/", "/usr/local/bin/")
        link = image / "etc/systemd/system/multi-user.target.wants" / unit
        assert str(link.readlink()) == f"/etc/systemd/system/{unit}"

    assert "updated" not in lameduck.run("install", "--root", image, check=True).stdout
    lameduck.run("uninstall", "--root", image, check=True)
    assert files(image) == ["etc/lameduck/config.toml"]
    assert "not installed" in lameduck.run("uninstall", "--root", image, check=True).stdout


def test_a_bad_config_or_root_installs_nothing(lameduck, image):
    lameduck.write("image/etc/lameduck/config.toml", "timeot = 5\n")
    done = lameduck.run("install", "--root", image)
    assert (done.returncode, files(image)) == (2, ["etc/lameduck/config.toml"])
    assert "config.toml:1" in done.stderr

    done = lameduck.run("install", "--root", image / "missing")
    assert done.returncode == 2
    assert "no such folder" in done.stderr


def test_a_package_is_enabled_and_not_shadowed(lameduck, image):
    packaged = ["usr/bin/lameduck", *(f"usr/lib/systemd/system/{unit}" for unit in UNITS)]
    for path in packaged:
        lameduck.write(f"image/{path}", "")
    lameduck.run("install", "--root", image, check=True)
    assert files(image) == sorted([*packaged, *(f"etc/systemd/system/multi-user.target.wants/{it}" for it in UNITS)])
    assert "belong to a package" in lameduck.run("uninstall", "--root", image, check=True).stdout
    assert files(image) == sorted(packaged)


def test_install_during_a_boot_with_another_config_and_uninstall(guest, wait_for_protection):
    config = "/opt/my 100% $HOME/drain.toml"
    guest.copy_in(binary.path(), "/root/lameduck")
    guest.write(config, '[[step]]\nname = "talk"\nrun = "echo hello from a step"\n', 0o666)
    refused = guest.run(f"/root/lameduck install -c '{config}'", check=False)
    assert refused.returncode == 2
    assert "other users can write" in refused.stderr
    guest.run(f"chmod 644 '{config}'")

    # As under cloud-init: multi-user.target waits for the unit that installs.
    guest.write("/root/provision", f"#!/bin/sh\nexec /root/lameduck install -c '{config}' >/root/said\n", 0o755)
    guest.write("/etc/systemd/system/provision.service", "[Service]\nType=oneshot\nExecStart=/root/provision\n")
    guest.run("systemctl add-wants multi-user.target provision.service && systemctl start multi-user.target")
    assert "the guard starts when the boot has finished" in guest.read("/root/said")
    wait_for_protection(guest, lock=True, guard=True)
    assert guest.run("systemd-analyze verify --man=no /etc/systemd/system/lameduck*.service").stderr == ""

    guest.run("lameduck drain && journalctl --sync")
    run = json.loads(guest.run("lameduck status --json").stdout)["run"]["run"]
    assert "hello from a step" in guest.run(f"journalctl LAMEDUCK_RUN={run} LAMEDUCK_STEP=talk").stdout

    guest.run("lameduck uninstall")
    assert guest.run("find /etc/systemd /run/systemd/logind.conf.d /usr/local -name '*lameduck*'").stdout == ""
    assert "lameduck" not in guest.run("systemctl list-units --all; systemd-inhibit --list").stdout
    limit = "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager InhibitDelayMaxUSec"
    assert guest.run(f"busctl get-property {limit}").stdout == "t 5000000\n"


def test_a_drain_that_uninstall_interrupted_is_not_resumed(guest):
    guest.install_lameduck('[[step]]\nname = "held"\nrun = "echo held >/dev/ttyS1; sleep 600"')
    guest.run("lameduck drain --no-wait --then poweroff")
    guest.evidence.wait_for("held")
    assert "called off" in guest.run("lameduck uninstall").stderr
    guest.run(
        "! test -e /run/lameduck/variables.json && /root/lameduck install && test -e /run/lameduck/variables.json"
    )
    run = json.loads(guest.run("lameduck status --json").stdout)["run"]
    assert (run["state"], run["steps"][0]["detail"], guest.evidence.texts()) == ("cancelled", "interrupted", ["held"])

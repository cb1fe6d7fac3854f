"""The Packer example, and the image that its script makes."""

import shutil
import subprocess

import pytest

from rig import tools
from rig.paths import PROJECT

EXAMPLE = PROJECT / "packaging/packer"


def packer(*arguments, home):
    command = [tools.program("packer"), *arguments]
    return subprocess.run(
        command, env=tools.environment(home), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_packer_accepts_the_example(tmp_path, dist):
    for check in (["fmt", "-check", "-diff"], ["validate", "-syntax-only"]):
        done = packer(*check, EXAMPLE, home=tmp_path)
        assert done.returncode == 0, done.stdout

    # The OpenStack builder is a plugin, so the provisioners are validated with Packer's own empty builder.
    copy = shutil.copytree(EXAMPLE, tmp_path / "example")
    (copy / "source.pkr.hcl").write_text('source "null" "base" {\n  communicator = "none"\n}\n')
    (copy / "build.pkr.hcl").write_text((EXAMPLE / "build.pkr.hcl").read_text().replace(".openstack.", ".null."))

    def validate(binary):
        return packer("validate", f"-var=binary={binary}", f"-var=config_folder={tmp_path}", copy, home=tmp_path)

    done = validate(dist / "lameduck")
    assert done.returncode == 0, done.stdout
    assert validate(dist / "missing").returncode == 1


def test_an_upgrade_does_not_lose_the_config_that_the_units_name(lameduck):
    lameduck.write("image/opt/drain.toml", "")
    unit = lameduck.directory / "image/etc/systemd/system/lameduck.service"
    lameduck.run("install", "--root", "image", "-c", "/opt/drain.toml", check=True)

    done = lameduck.run("install", "--root", "image")
    assert (done.returncode, "/opt/drain.toml" in unit.read_text()) == (2, True)
    assert "give the same --config again" in done.stderr

    lameduck.write("image/etc/lameduck/config.toml", "")
    assert "named another config" in lameduck.run("install", "--root", "image", check=True).stderr
    assert "/opt/drain.toml" not in unit.read_text()


def test_a_config_outside_the_image_is_refused_with_the_way_in(lameduck):
    (lameduck.directory / "image").mkdir()
    done = lameduck.run("install", "--root", "image", "-c", lameduck.config(""))
    assert done.returncode == 2
    assert f"copy the config to {lameduck.directory}/image/etc/lameduck/config.toml" in done.stderr


@pytest.mark.timeout(900)
def test_an_image_is_protected_from_its_first_boot_and_carries_no_state(start_guest, dist, protected):
    builder = start_guest()
    builder.copy_in(dist / "lameduck", "/root/upload/lameduck")
    builder.write("/root/upload/config/steps.d/mark", "#!/bin/sh\necho drained >/dev/ttyS1\n", 0o775)
    builder.run("sh -s /root/upload", stdin=(EXAMPLE / "install.sh").read_bytes(), timeout=200)
    assert builder.run("find /var/lib /run /root -ignore_readdir_race -name '*lameduck*'").stdout == ""
    # Without a machine id the next boot is a first one, and applies presets such as RHEL's.
    builder.write("/usr/lib/systemd/system-preset/99-default.preset", "disable lameduck*\n")
    builder.run("rm /etc/machine-id")
    builder.press_power_button()
    builder.wait_off()
    assert builder.evidence.texts() == []

    machine = start_guest(clone_of=builder)
    assert protected(machine)["run"] is None
    machine.press_power_button()
    machine.wait_off()
    assert machine.evidence.texts() == ["drained"]

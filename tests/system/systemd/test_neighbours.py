"""The agent among other programs and users of the machine."""

import json

import pytest

from rig import binary
from rig.wait import until

STEP = '[[step]]\nname = "work"\nrun = "echo worked >/dev/ttyS1; echo the-last-line"\n'
LOGIND = "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager"
CHROOT = """
set -e; mkdir /mnt/other; cd /mnt/other; cp -a /bin /lib /lib64 .
for folder in usr run proc root etc; do mkdir $folder; mount --bind /$folder $folder; done
"""


def test_a_power_off_waits_for_a_block_lock_and_doctor_names_its_holder(start_guest):
    guest = start_guest(257)
    guest.install_lameduck(STEP)

    def block():
        guest.run("systemd-run --unit=upgrade systemd-inhibit --who=APT --what=shutdown --mode=block sleep 900")
        until(lambda: "APT" in guest.run("systemd-inhibit --list").stdout)

    def waiting():
        detail = json.loads(guest.run("lameduck status --json").stdout)["run"]["detail"]
        return "APT (PID " in detail and detail

    block()
    diagnosis = json.loads(guest.run("lameduck doctor --json", check=False).stdout)
    [button] = [check for check in diagnosis["checks"] if check["name"] == "power button"]
    assert not diagnosis["protected"] and "APT (PID " in button["detail"]

    guest.run("lameduck drain --then poweroff")
    assert "FDO error" not in until(waiting, interval=0.5)
    # A cancel ends the wait.
    guest.run("lameduck undrain && systemctl stop upgrade && sleep 5")
    block()
    guest.run("lameduck drain --then poweroff")
    until(waiting, interval=0.5)
    guest.spawn("systemctl stop upgrade")
    guest.wait_off()
    assert guest.evidence.texts() == ["worked", "worked"]


def test_a_higher_limit_that_is_set_later_is_not_hidden(guest):
    def wait_for_limit(seconds):
        read = f"busctl get-property {LOGIND} InhibitDelayMaxUSec"
        until(lambda: guest.run(read).stdout == f"t {seconds}000000\n", interval=0.5)

    guest.install_lameduck(f'timeout = "90s"\n{STEP}')
    wait_for_limit(120)
    # The kubelet reads its limit back at once, so a higher one must take effect with no help from the agent.
    kubelet = "/etc/systemd/logind.conf.d/99-kubelet.conf"
    guest.run("systemctl kill -s STOP lameduck")
    guest.write(kubelet, "[Login]\nInhibitDelayMaxSec=140\n")
    guest.run("systemctl kill -s HUP systemd-logind")
    wait_for_limit(140)
    guest.run("systemctl kill -s CONT lameduck")
    for seconds, expected in [(30, 120), (150, 150)]:
        guest.write(kubelet, f"[Login]\nInhibitDelayMaxSec={seconds}\n")
        wait_for_limit(expected)


def test_the_status_line_that_every_user_can_read_has_no_output(guest):
    guest.install_lameduck(STEP.replace('line"', 'line; false"'))
    assert "the-last-line" in guest.run("lameduck drain", check=False).stdout
    until(lambda: guest.run("systemctl show -P StatusText lameduck").stdout == "failed: work\n", interval=0.5)


def test_a_read_only_usr_takes_another_prefix_and_a_chroot_is_refused(guest):
    guest.copy_in(binary.path(), "/root/lameduck")
    guest.write("/etc/lameduck/config.toml", STEP)
    guest.run(CHROOT)
    assert "this is a chroot" in guest.run("chroot /mnt/other /root/lameduck install", check=False).stderr

    guest.run("mount --bind -o ro /usr /usr")
    assert "--prefix /opt" in guest.run("/root/lameduck install", check=False).stderr
    guest.run("mkdir -m 777 /srv/open")
    assert "other users can write" in guest.run("/root/lameduck install --prefix /srv/open", check=False).stderr
    assert "sudo /opt/bin/lameduck doctor" in guest.run("/root/lameduck install --prefix /opt").stdout
    assert "updated" not in guest.run("/root/lameduck install").stdout
    guest.run("/root/lameduck uninstall && test ! -e /opt/bin/lameduck && /root/lameduck install --prefix /opt")
    guest.spawn("systemctl start poweroff.target")
    guest.wait_off()
    assert guest.evidence.texts() == ["worked"]


@pytest.mark.parametrize("ending", ["systemctl stop upgrade", "systemctl poweroff --ignore-inhibitors"])
def test_a_power_off_waits_for_a_block_lock_that_logind_would_let_root_past_and_checks_again(guest, ending):
    guest.install_lameduck(STEP + 'check = "test ! -e /run/restarted"\n')
    guest.run("systemd-run --unit=upgrade systemd-inhibit --who=APT --what=shutdown --mode=block sleep 900")
    until(lambda: "APT" in guest.run("systemd-inhibit --list").stdout)
    guest.run("lameduck drain --then poweroff")
    until(lambda: "APT (PID " in guest.run("lameduck status --json").stdout, interval=0.5)
    guest.write("/etc/lameduck/conf.d/new.toml", '[[step]]\nname = "new"\nrun = "echo new >/dev/ttyS1"')
    guest.spawn(f"systemctl reload lameduck; touch /run/restarted; {ending}")
    guest.wait_off()
    assert guest.evidence.texts() == ["worked", "worked", "new"]


def test_a_power_off_that_is_dropped_while_systemd_is_busy_does_not_happen(guest):
    guest.install_lameduck(STEP.replace("echo the-last-line", "until [ -e /run/reloading ]; do sleep 0.1; done"))
    generator = "/etc/systemd/system-generators/slow"
    guest.write(generator, "#!/bin/sh\ntouch /run/reloading; until [ -e /run/go ]; do sleep 0.1; done\n")
    guest.run(f"chmod +x {generator} && lameduck drain --then poweroff --no-wait")
    guest.spawn("systemctl daemon-reload")
    until(lambda: json.loads(guest.run("lameduck status --json").stdout)["run"]["state"] == "drained", interval=0.5)
    guest.run("sleep 2 && lameduck drain && lameduck undrain && touch /run/go")
    guest.run("systemctl is-active lameduck && sleep 5 && systemctl is-active lameduck")
    assert guest.evidence.texts() == ["worked"]


def test_uninstall_calls_off_a_power_off_that_waits_for_a_block_lock(guest):
    guest.install_lameduck(STEP)
    guest.run("systemd-run --unit=upgrade systemd-inhibit --who=APT --what=shutdown --mode=block sleep 900")
    until(lambda: "APT" in guest.run("systemd-inhibit --list").stdout)
    guest.run("lameduck drain --then poweroff")
    assert "called off" in guest.run("lameduck uninstall").stderr
    guest.run("systemctl stop upgrade && /root/lameduck install && sleep 5")
    assert "lameduck was uninstalled" in guest.run("lameduck status --json").stdout
    assert guest.run("systemctl list-jobs --no-legend").stdout == ""

"""The generated user_data on real guests."""

import hashlib
import json
import shlex
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import jsonschema
import pytest
import yaml

from rig.http import Reply, Server
from rig.wait import until

CONFIG = '[[step]]\nname = "config"\nrun = "echo from the config >/dev/ttyS1"\n'
SCRIPT = "#!/bin/sh\n# Grüße\necho from steps.d >/dev/ttyS1\n"
WRONG_SUM = "0" * 64
SCHEMA = "/usr/lib/python3/dist-packages/cloudinit/config/schemas/schema-cloud-config-v1.json"


@pytest.fixture
def downloads(cleanup, dist):
    content = (dist / "lameduck").read_bytes()
    return cleanup.enter_context(Server(lambda _: Reply(200, content)))


@pytest.fixture
def user_data(lameduck, downloads, dist):
    def generate(guest, sha256=None):
        lameduck.write("steps.d/10-script", SCRIPT, 0o755)
        url = f"http://{guest.forward(downloads.port)}/lameduck?a=[1]&b=$x"
        sha256 = sha256 or hashlib.sha256((dist / "lameduck").read_bytes()).hexdigest()
        arguments = ["-c", lameduck.config(CONFIG), "--url", url, "--sha256", sha256]
        return lameduck.run("cloud-init", *arguments, check=True).stdout

    return generate


def cloud_init_errors(guest):
    """Waits for cloud-init to finish."""
    read = "cat /run/cloud-init/result.json"
    result = until(lambda: guest.run(read, check=False).stdout, 300, "cloud-init's result", interval=2)
    return json.loads(result)["v1"]["errors"]


@pytest.mark.timeout(900)
def test_the_boot_finishes_and_the_power_button_drains(start_guest, user_data, downloads, protected):
    guest = start_guest(cloud_init=True, boot=False)
    parts = MIMEMultipart()
    parts.attach(MIMEText("#cloud-config\nruncmd: ['echo own command >/dev/ttyS1']\n", "cloud-config"))
    ours = user_data(guest)
    parts.attach(MIMEText(ours, "cloud-config"))
    guest.seed(parts.as_string())
    downloads.inject(Reply(503), times=1)
    guest.boot()

    assert cloud_init_errors(guest) == []
    jsonschema.Draft4Validator(json.loads(guest.read(SCHEMA))).validate(yaml.safe_load(ours))
    assert protected(guest)["run"] is None
    assert guest.run("ls -A /usr/local/bin").stdout == "lameduck\n"

    guest.press_power_button()
    guest.wait_off()
    assert guest.evidence.texts() == ["own command", "from the config", "from steps.d"]


def test_a_wrong_checksum_installs_nothing_and_stops_the_commands(guest, user_data):
    """Without cloud-init, which would cost a boot: its script is put together here as it would be there."""
    document = yaml.safe_load(user_data(guest, WRONG_SUM))
    installer = document["write_files"][-1]
    guest.write(installer["path"], installer["content"])
    lines = [line if isinstance(line, str) else shlex.join(line) for line in [*document["runcmd"], "true"]]

    done = guest.run("\n".join(lines), check=False, timeout=200)
    assert done.returncode == 1
    assert f"NOT installed, and shutdowns will not drain: wrong checksum: expected {WRONG_SUM}" in done.stderr
    assert guest.run("find /usr/local/bin /etc/systemd -name '*lameduck*'").stdout == ""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cloud_init_reports_a_wrong_checksum(start_guest, user_data):
    guest = start_guest(cloud_init=True, boot=False)
    guest.seed(user_data(guest, WRONG_SUM))
    guest.boot()

    assert cloud_init_errors(guest)
    assert "status: error" in guest.run("cloud-init status", check=False, timeout=200).stdout
    until(lambda: "wrong checksum" in guest.console(), what="the cause on the console")
    assert guest.run("ls -A /usr/local/bin").stdout == ""

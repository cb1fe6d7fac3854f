import base64
import json

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from rig.http import DROP, HANG, Reply
from rig.paths import PROJECT
from rig.process import free_port
from rig.receiver import Receiver
from rig.wait import until

STEP = '[[step]]\nname = "mark"\nrun = "echo marked >>log"\n'


def callback(url, more=""):
    return f'[[callback]]\nurl = "{url}"\n{more}\n'


def test_the_public_library_accepts_the_signature(lameduck, receiver):
    secret = "whsec_" + base64.b64encode(b"a key of thirty-two bytes, or so").decode()
    lameduck.write("key", secret + "\r\n", 0o600)
    lameduck.write("token", "Bearer s3cret\n", 0o600)
    more = 'secret_file = "key"\nheaders = { X-Team = "search" }\nheader_files = { Authorization = "token" }'
    done = lameduck.run("run", "--json", "-c", lameduck.config(STEP + callback(receiver.url, more)), check=True)

    verified = [Webhook(secret).verify(it.body, dict(it.headers)) for it in receiver.requests]
    assert verified[-1] == json.loads(done.stdout)
    assert receiver.states() == ["draining", "drained"]
    last = receiver.requests[-1]
    assert (last.headers["X-Team"], last.headers["Authorization"]) == ("search", "Bearer s3cret")
    with pytest.raises(WebhookVerificationError):
        Webhook(secret).verify(last.body.replace(b"drained", b"failed"), dict(last.headers))


def test_tls_is_verified_and_a_client_certificate_is_shown(lameduck, authority, cleanup):
    receiver = cleanup.enter_context(Receiver(tls=authority.server_context(require_client_cert=True)))
    done = lameduck.run("run", "-c", lameduck.config(callback(receiver.url)), check=True)
    assert "TLS with https://127.0.0.1" in done.stderr
    assert receiver.requests == []

    identity = authority.issue("web-1")
    tls = f'tls = {{ ca_file = "{authority.cert}", cert_file = "{identity.cert}", key_file = "{identity.key}" }}'
    lameduck.run("run", "-c", lameduck.config(callback(receiver.url, tls)), check=True)
    assert receiver.states() == ["drained"]
    assert receiver.requests[0].client_cert["subjectAltName"] == (("DNS", "web-1"),)


def test_the_slack_example_posts_once_and_keeps_output_as_text(lameduck, receiver):
    lameduck.write("slack.url", f"{receiver.url}/services/s3cret\n", 0o600)
    lameduck.write("said", '<!channel> "quoted" \\ {{host}} & more\n')
    step = '[[step]]\nname = "flush"\nrun = "cat said; exit 1"\n'
    done = lameduck.run("run", "-c", lameduck.config((PROJECT / "config/slack.toml").read_text() + step))
    [message] = receiver.reports
    assert message["text"].endswith('failed: flush: &lt;!channel&gt; "quoted" \\ {{host}} &amp; more')
    assert "s3cret" not in done.stdout + done.stderr


def test_the_last_report_is_retried_under_one_id(lameduck, receiver):
    receiver.inject(Reply(503))
    receiver.inject(DROP)
    lameduck.run("run", "-c", lameduck.config(STEP + callback(receiver.url, 'states = ["drained"]')), check=True)
    assert len(receiver.requests) == 3
    assert len({it.headers["webhook-id"] for it in receiver.requests}) == 1
    assert receiver.states() == ["drained"]


@pytest.mark.parametrize("fault", ["down", "hanging"])
def test_a_bad_receiver_holds_up_neither_the_steps_nor_another_receiver(lameduck, receiver, cleanup, fault):
    hanging = cleanup.enter_context(Receiver())
    hanging.inject(HANG, times=None)
    url = hanging.url if fault == "hanging" else f"http://127.0.0.1:{free_port()}"
    done = lameduck.run("run", "-c", lameduck.config(STEP + callback(url + "/s3cret") + callback(receiver.url)))
    assert (done.returncode, receiver.states()) == (0, ["draining", "drained"])
    assert "warning: callback 1" in done.stderr
    assert "s3cret" not in done.stderr


def test_a_long_step_sends_heartbeats_and_an_ended_run_none(start_agent, receiver):
    agent = start_agent('[[step]]\nname = "w"\nwait_for = "test -e go"\n' + callback(receiver.url, "heartbeat = 0.2"))
    agent.cli("drain", "--no-wait", check=True)
    until(lambda: len(receiver.reports) > 4, what="heartbeats")
    assert len({it.headers["webhook-id"] for it in receiver.requests}) > 4
    assert receiver.reports[-1]["steps"][0]["seconds"] > receiver.reports[0]["steps"][0]["seconds"]

    agent.lameduck.write("go", "")
    agent.cli("drain", check=True)
    agent.restart()
    agent.cli("undrain", check=True)
    assert [it["state"] for it in receiver.reports].count("drained") == 1
    assert receiver.states()[-1] == "restored"
    assert [it["seq"] for it in receiver.reports] == sorted(it["seq"] for it in receiver.reports)

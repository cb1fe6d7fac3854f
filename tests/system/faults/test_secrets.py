"""One secret in every place that takes one, servers that echo it, and a search of all that lameduck says."""

import base64
import json

import pytest

from rig.http import Reply, Server
from rig.wait import until

SECRET = "UGxhbnRlZFNlY3JldFBsYW50ZWRTZWNyZXQx"
SERVER = "0b7e3f1a-5a3c-4d0e-9d57-1f2f3a4b5c6d"
ARN = "arn:aws:elasticloadbalancing:eu-west-1:123456789012:targetgroup/web/73e2d6bc24d8a067"
CLOUDS = """
clouds:
  only:
    region_name: eu-de
    auth: {{auth_url: "{url}/v3", username: u, password: {secret}, project_id: p, user_domain_name: d}}
"""


def config(url, directory):
    aws = f'env = {{ AWS_ACCESS_KEY_ID = "id", AWS_SECRET_ACCESS_KEY = "{SECRET}", AWS_SESSION_TOKEN = "{SECRET}" }}'
    aws_urls = f'endpoint_url = "{url}", metadata_url = "{url}"'
    actions = [
        'run = "echo $TOKEN; exit 1"\nenv_file = "variables"',
        'run = "cat secret; exit 1"\nprivate = true',
        f'http = {{ url = "{url}/{SECRET}" }}',
        f'http = {{ url = "{url}", header_files = {{ Authorization = "secret" }} }}',
        f'consul = {{ address = "{url}", token_file = "secret" }}',
        f'nomad = {{ address = "{url}", token_file = "secret" }}',
        f'elasticsearch = {{ address = "{url}", user = "u", password_file = "secret" }}',
        f'digitalocean_snapshot = {{ droplet = 1, api_url = "{url}", metadata_url = "{url}", token_file = "secret" }}',
        f'aws_target_group = {{ arn = "{ARN}", target = "i-1", {aws_urls} }}\n{aws}',
        'kubernetes = { kubeconfig = "kubeconfig", node = "n" }',
    ]
    rules = 'after = []\ntimeout = 3\nwhen = ["terminate"]'
    steps = "".join(f'[[step]]\nname = "s{number}"\n{rules}\n{action}\n' for number, action in enumerate(actions))
    return f"""{steps}
        [[callback]]
        url_file = "url"
        secret_file = "secret"
        header_files = {{ Authorization = "secret" }}
        [openstack]
        metadata_url = "{url}"
        console = "{directory}/console"
        report = ["metadata"]
        clouds_file = "clouds.yaml"
        [otc_scaling]
        metadata_url = "{url}"
        clouds_file = "clouds.yaml"
        [fleet]
        etcd = "{url}"
        user = "u"
        password_file = "secret"
        group = "g"
        [metrics]
        file = "{directory}/metrics.prom"
    """


@pytest.mark.parametrize("status", [400, 401, 503])
def test_no_log_report_console_line_or_error_holds_a_secret(start_agent, cleanup, status):
    def echo(request):
        if request.path.endswith("meta_data.json"):
            return Reply.json({"uuid": SERVER, "project_id": "p", "availability_zone": "eu-de-01"})
        holding = [
            text for text in [request.target, *request.headers.values(), request.body.decode()] if SECRET in text
        ]
        said = " ".join(text[max(text.index(SECRET) - 10, 0) :][:60] for text in holding)
        return Reply.json({"message": f"refused {said}", "error": {"message": f"refused {said}"}}, status)

    server = cleanup.enter_context(Server(echo))
    agent = start_agent("")
    kubeconfig = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": server.url}}],
        "users": [{"name": "c", "user": {"token": SECRET}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    for name, text in {
        "secret": SECRET,
        "variables": f"TOKEN={SECRET}",
        "url": f"{server.url}/{SECRET}",
        "clouds.yaml": CLOUDS.format(url=server.url, secret=SECRET),
        "kubeconfig": json.dumps(kubeconfig),
        "console": "",
    }.items():
        agent.lameduck.write(name, text, 0o600)
    agent.lameduck.config(config(server.url, agent.directory))
    agent.restart()

    # With a deadline, the run does not wait for its slot.
    commands = [["check"], ["run", "--kind", "terminate", "--deadline", "60s"], ["drain", "--no-wait"]]
    said = {" ".join(command): agent.cli(*command) for command in commands}
    until(lambda: not agent.status()["health"]["fleet"]["ok"], what="the store's refusal")
    commands = [["doctor"], ["status"], ["fleet", "status"], ["undrain"], ["history", "--json"]]
    said |= {" ".join(command): agent.cli(*command) for command in commands}
    gate = ["gate", "openstack", "--server", SERVER, "--cloud", "only", "--timeout", "3s"]
    said["gate"] = agent.lameduck.run(*gate)

    texts = {name: done.stdout + done.stderr for name, done in said.items()}
    texts |= {name: (agent.directory / name).read_text() for name in ["console", "metrics.prom"]}
    texts |= {"log": agent.log(), "reports": "".join(it.body.decode() for it in server.requests if b'"seq"' in it.body)}
    assert all(texts.values()), texts
    assert sum(SECRET in str(it.headers) for it in server.requests) > 5
    forms = [SECRET[:12], base64.b64encode(f"u:{SECRET}".encode()).decode()[:16]]
    leaks = {
        f"{name}: {line}"
        for name, text in texts.items()
        for line in text.splitlines()
        if any(it in line for it in forms)
    }
    assert not leaks, "\n".join(sorted(leaks))

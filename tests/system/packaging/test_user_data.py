"""`lameduck cloud-init` and the Terraform module, read back with cloud-init's own YAML parser."""

import base64
import gzip
import json
import subprocess

import pytest
import yaml

from rig import tools
from rig.paths import PROJECT

URL = "https://files.example/lameduck?a=$(id)&b=1"
SUM = "1" * 64
CONFIG = '[[step]]\nname = "a"\nrun = "./bin/flush now"\n'
FILES = {
    "bin/flush": "#!/bin/sh\n\techo ${HOME} %{x} 'a: #b' \n\n\n",
    "conf.d/10-time.toml": "  timeout = 600",
    "conf.d/20-empty.toml": "",
    "conf.d/30-blank.toml": "\n  \n# ---\n",
    "steps.d/10 no: #1": "#!/bin/sh\necho grüße \u2028\x85\n",
}


@pytest.fixture
def generate(lameduck):
    def run(config, files=None, *arguments, url=URL, sha256=SUM):
        for name, text in (files or {}).items():
            lameduck.write(f"site/{name}", text, 0o755 if "#!" in text else 0o644)
        config = lameduck.write("site/web.toml", config).relative_to(lameduck.directory)
        return lameduck.run("cloud-init", "-c", config, "--url", url, "--sha256", sha256, *arguments)

    return run


@pytest.fixture
def module(tmp_path):
    """Applies the module, and gives what was said and the outputs."""

    def apply(program="terraform", **variables):
        source = {"source": str(PROJECT / "packaging/terraform/user-data"), "url": URL, "sha256": SUM}
        arguments = source | {name: f"${{var.{name}}}" for name in variables}
        root = {
            "variable": {name: {} for name in variables},
            "module": {"it": arguments},
            "output": {"it": {"value": "${module.it}"}},
        }
        (tmp_path / "main.tf.json").write_text(json.dumps(root))
        (tmp_path / "terraform.tfvars.json").write_text(json.dumps(variables))

        def run(*arguments):
            command = [tools.program(program), *arguments, "-no-color"]
            return subprocess.run(
                command, cwd=tmp_path, env=tools.environment(tmp_path), capture_output=True, text=True
            )

        assert run("get").returncode == 0
        done = run("apply", "-auto-approve")
        outputs = json.loads(run("output", "-json").stdout)["it"]["value"] if done.returncode == 0 else None
        return " ".join((done.stdout + done.stderr).split()), outputs

    return apply


def carried(user_data):
    """Path to (mode, bytes)."""
    assert user_data.startswith("#cloud-config\n")
    assert user_data.isascii()
    return {
        file["path"].removeprefix("/etc/lameduck/"): (
            file["permissions"],
            base64.b64decode(file["content"]) if file.get("encoding") == "b64" else file["content"].encode(),
        )
        for file in yaml.safe_load(user_data)["write_files"]
    }


def test_every_file_arrives_as_it_was(generate, lameduck):
    lameduck.write("site/steps.d/10-old.bak", "left behind")
    (lameduck.directory / "site/blob").write_bytes(b"\xff\r\n\0")
    done = generate(CONFIG, FILES, "--include", "site/bin/flush", "--include", "./site/blob")
    assert (done.returncode, done.stderr) == (0, "")

    files = carried(done.stdout)
    installer = yaml.safe_load(done.stdout)["runcmd"][0]
    assert installer[2:] == [URL, SUM]
    assert files.pop(installer[1])[1].startswith(b"#!/bin/sh")
    assert files.pop("blob") == ("0600", b"\xff\r\n\0")
    wanted = {"config.toml": CONFIG, **FILES}
    assert files == {name: ("0755" if "#!" in text else "0600", text.encode()) for name, text in wanted.items()}


def test_a_script_saved_on_windows_will_run(generate, module):
    files = {"steps.d/a": "\ufeff#!/bin/sh\r\ntrue\r\n"}
    for user_data in (generate("", files).stdout, module(files=files)[1]["cloud_config"]):
        assert carried(user_data)["steps.d/a"] == ("0755", b"#!/bin/sh\ntrue\n")


@pytest.mark.parametrize("program", ["terraform", "tofu"])
def test_the_module_writes_the_same_user_data(generate, module, program):
    ours = generate(CONFIG, FILES, "--include", "site/bin/flush").stdout
    said, outputs = module(program, config=CONFIG, files=FILES)
    assert "Warning" not in said

    theirs = outputs["cloud_config"]
    assert carried(theirs) == carried(ours)
    assert yaml.safe_load(theirs) | {"write_files": 0} == yaml.safe_load(ours) | {"write_files": 0}
    assert gzip.decompress(base64.b64decode(outputs["base64gzip"])).decode() == theirs


def test_secrets_and_size_are_warned_of(generate, module):
    config = CONFIG + 'env = { API_TOKEN = "hunter2" }\n' + "# filler\n" * 2000
    done = generate(config)
    assert done.returncode == 0
    assert "site/web.toml:4 seems to hold a secret" in done.stderr
    assert "past the limit of AWS (16384)" in done.stderr
    assert "hunter2" not in done.stderr

    said, outputs = module(config=config)
    assert outputs
    assert "a secret in /etc/lameduck/config.toml" in said
    assert "larger than size_limit" in said


def test_a_config_that_does_nothing_is_warned_of_but_not_one_for_a_gate(generate):
    assert "has no steps" in generate("").stderr
    assert generate("[openstack]\n").stderr == ""


def test_files_that_the_config_names_are_warned_of(generate):
    config = CONFIG + '[[callback]]\nurl = "https://a.example"\nsecret_file = "/etc/lameduck/key"\n'
    said = generate(config, {"key": "abc"}).stderr
    assert "names /etc/lameduck/key, which is not in the user_data; deliver it" in said
    assert "names /etc/lameduck/bin/flush, which is not in the user_data; carry it with --include" in said

    said = generate(config, {}, "--include", "site/key").stderr
    assert "site/key seems to hold a secret" in said
    assert "names /etc/lameduck/key" not in said


@pytest.mark.parametrize(
    ("config", "files", "arguments", "options", "said"),
    [
        ("timeot = 1", {}, [], {}, "web.toml:1"),
        ("", {"steps.d/a": "echo"}, [], {}, "no #! line"),
        ("", {"../outside": "x"}, ["--include", "site/../outside"], {}, "not in the config's folder"),
        ("", {"config.toml": ""}, ["--include", "site/config.toml"], {}, "would both be"),
        ("", {}, ["--include", "site/missing"], {}, "cannot read site/missing"),
        ("", {}, [], {"sha256": "abc"}, "64 hex digits"),
        ("", {}, [], {"url": "s3://bucket/lameduck"}, "http"),
        ("", {}, [], {"url": "https://a.example/lameduck.deb"}, "plain `lameduck` binary"),
    ],
)
def test_what_cannot_work_prints_no_user_data(generate, config, files, arguments, options, said):
    done = generate(config, files, *arguments, **options)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"sha256": "abc"}, "64 hex digits"),
        ({"url": "https://a.example/lameduck.deb"}, "not of a package"),
        ({"files": {"../passwd": ""}}, "without .."),
        ({"files": {"steps.d/a": "echo", "steps.d/.gitkeep": "", "steps.d/README.md": "x"}}, "These do not: a."),
    ],
)
def test_the_module_refuses_what_cannot_work(module, variables, wanted):
    said, outputs = module(**variables)
    assert outputs is None
    assert wanted in said

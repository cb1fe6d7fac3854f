"""`lameduck generate`."""

import json
import re
import subprocess
import tomllib

import jsonschema
import pytest

from rig.paths import PROJECT

STEP = '[[step]]\nname = "a"\n'


@pytest.fixture
def schema(lameduck):
    schema = json.loads(lameduck.run("generate", "schema", check=True).stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_every_example_fits_the_schema(schema):
    examples = [(file.name, file.read_text()) for file in PROJECT.glob("config/*.toml")]
    assert examples
    for page in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")]:
        examples += [(page.name, block) for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]

    errors = [(name, error.message) for name, text in examples for error in schema.iter_errors(tomllib.loads(text))]
    assert errors == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('timeot = "1m"', "timeot"),
        (STEP + 'run = "true"\nretrys = 1', "retrys"),
        (STEP + 'run = "true"\nwhen = ["destroy"]', "destroy"),
        (STEP + 'http = { url = "https://a.example", metod = "GET" }', "metod"),
        (STEP + 'run = "true"\nwait_for = "true"', "wait_for"),
        (STEP, "run"),
        ('[[step]]\nrun = "true"', "name"),
        ('[[callback]]\nurl = "https://a.example"\nsecret = "x"', "secret"),
        ("[aws]\nmetadata_uri = 1", "metadata_uri"),
    ],
)
def test_the_schema_refuses_what_check_refuses(lameduck, schema, text, named):
    assert lameduck.run("check", "-c", lameduck.config(text)).returncode == 2
    errors = list(schema.iter_errors(tomllib.loads(text)))
    assert any(named in it.message for error in errors for it in [error, *error.context])


def test_every_command_has_a_man_page(lameduck):
    lameduck.run("generate", "man", "new/man1", check=True)
    pages = lameduck.directory / "new/man1"

    commands = set(re.findall(r"^  ([a-z-]+)  ", lameduck.run("--help").stdout, re.MULTILINE)) - {"help"}
    assert "cloud-init" in commands
    assert {f"lameduck-{command}.1" for command in commands} <= {page.name for page in pages.iterdir()}
    assert r"\-\-sha256" in (pages / "lameduck-cloud-init.1").read_text()


def test_a_folder_that_cannot_be_made_is_named(lameduck):
    done = lameduck.run("generate", "man", lameduck.write("file", "") / "man1")
    assert done.returncode == 1
    assert "file/man1" in done.stderr


def test_bash_completes_commands_and_flags(lameduck):
    script = lameduck.run("generate", "completions", "bash", check=True).stdout

    def complete(*words):
        ask = f"COMP_WORDS=(lameduck {' '.join(words)}); COMP_CWORD={len(words)}; _lameduck lameduck {words[-1]} x"
        bash = f'{script}\n{ask}; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash"], input=bash, capture_output=True, text=True, check=True).stdout.split()

    assert complete("undr") == ["undrain"]
    assert complete("drain", "--no-w") == ["--no-wait"]

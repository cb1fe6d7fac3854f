"""The Terraform examples. Of the three providers only AWS's is installed, so the others are just parsed."""

import re
import shutil
import subprocess
import textwrap

import pytest

from rig import tools
from rig.paths import PROJECT

EXAMPLES = PROJECT / "packaging/terraform/examples"


def terraform(directory, home, *args):
    argv = [tools.program("terraform"), f"-chdir={directory}", *args]
    done = subprocess.run(argv, env=tools.environment(home), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("cloud", ["aws", "azure", "gcp"])
def test_an_example_parses_and_so_does_the_config_in_it(lameduck, tmp_path, cloud):
    terraform(EXAMPLES / cloud, tmp_path, "fmt", "-check", "-diff")
    config = re.search(r"<<-TOML\n(.*?)\n *TOML", (EXAMPLES / cloud / "main.tf").read_text(), re.DOTALL)[1]
    assert f"[{cloud}]" in config
    lameduck.run("check", "-c", lameduck.config(textwrap.dedent(config)), check=True)


def test_the_aws_provider_accepts_its_example_and_the_policy_outlives_the_group(tmp_path):
    example = shutil.copytree(EXAMPLES / "aws", tmp_path / "aws")
    terraform(example, tmp_path, "init", f"-plugin-dir={tools.terraform_plugins()}")
    terraform(example, tmp_path, "validate")
    assert '"aws_autoscaling_group.machines" -> "aws_iam_role_policy.lameduck"' in terraform(example, tmp_path, "graph")

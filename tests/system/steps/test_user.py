"""What a step's `user` may reach, which only root can find out."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from rig import binary


@pytest.mark.parametrize("run", ['"./flush now"', '["./flush"]'])
def test_a_folder_or_script_that_the_user_is_shut_out_of_is_named(run):
    def as_root(command):
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        return subprocess.run([*sudo, binary.path(), command, "-c", config], capture_output=True, text=True)

    # Only its owner may enter pytest's own folder.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        config, script = folder / "config.toml", folder / "flush"
        config.write_text(f'[[step]]\nname = "flush"\nuser = "nobody"\nrun = {run}\n')
        script.write_text("#!/bin/sh\nid -un\n")
        script.chmod(0o700)
        for path, cause in [(folder, "may not enter"), (script, "may not execute")]:
            done = as_root("check")
            assert done.returncode == 2 and f"the user nobody {cause} {path};" in done.stderr
            path.chmod(0o755)
        done = as_root("run")
        assert done.returncode == 0 and "flush: nobody" in done.stderr

"""The limits that `doctor` takes from a cloud, against stand-ins."""

import json

import pytest

from standins.aws_api import AutoScaling, Hook
from standins.aws_imds import Imds
from standins.gcp import Metadata
from standins.otc_scaling import OtcScaling

STEP = '[[step]]\nname = "a"\nrun = "true"\n'


@pytest.fixture
def doctor(lameduck):
    """Gives the limits and the checks, each by name."""

    def run(config):
        diagnosis = json.loads(lameduck.run("doctor", "--json", "-c", lameduck.config(config)).stdout)
        return [{it["name"]: it for it in diagnosis[part]} for part in ("limits", "checks")]

    return run


def test_an_aws_hook_holds_for_a_hundred_heartbeats(doctor, cleanup):
    imds = cleanup.enter_context(Imds())
    group = cleanup.enter_context(AutoScaling(imds))
    config = (
        f'timeout = "1h"\nstop_limit = "2h"\n{STEP}[aws]\nmetadata_url = "{imds.url}"\nendpoint_url = "{group.url}"'
    )

    group.hooks = {"lameduck": Hook(heartbeat_timeout=30)}
    limits, checks = doctor(config)
    assert (limits["lifecycle hook"]["seconds"], limits["lifecycle hook"]["tightest"]) == (3000, True)
    assert checks["lifecycle hook"]["level"] == "warning"
    assert "allows 50m" in checks["lifecycle hook"]["detail"]

    group.hooks = {"another": Hook()}
    limits, checks = doctor(config)
    assert "lifecycle hook" not in limits
    assert checks["aws"]["level"] == "problem"


def test_an_otc_hook_holds_for_its_timeout_and_one_extension(doctor, cleanup):
    cloud = cleanup.enter_context(OtcScaling())
    limits, checks = doctor(f'{STEP}[otc_scaling]\nmetadata_url = "{cloud.url}"\nendpoint_url = "{cloud.url}"')
    assert (limits["lifecycle hook"]["seconds"], limits["lifecycle hook"]["tightest"]) == (7200, False)
    assert checks["otc_scaling"]["level"] == "ok"
    assert "lifecycle hook" not in checks


def test_a_platforms_limit_is_a_warning_with_its_fix(doctor, cleanup):
    table = f'[gcp]\nmetadata_url = "{cleanup.enter_context(Metadata()).url}"'
    limits, checks = doctor(STEP + table)
    assert checks["hypervisor's stop"]["level"] == "warning"
    assert (limits["hypervisor's stop"]["seconds"], limits["hypervisor's stop"]["tightest"]) == (120, True)
    assert 'set stop_limit = "120s"' in checks["hypervisor's stop"]["fix"]

    # A table without steps is all that a gate needs.
    limits, checks = doctor(table)
    assert (checks["config"]["level"], checks["time limits"]["level"]) == ("ok", "ok")

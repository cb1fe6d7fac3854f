"""`openstack_pool`. The same tests run against Octavia's real API and against the stand-in."""

import json
import subprocess

import pytest

from rig.last_step import run, step
from rig.servers.octavia import Octavia
from rig.wait import until
from standins.openstack import Cloud, keystone
from standins.openstack.pool import Pool

ADDRESS = "192.0.2.10"


@pytest.fixture(params=["stand-in", "otc", pytest.param("octavia", marks=pytest.mark.slow)])
def flavour(request):
    return request.param


@pytest.fixture
def pool(flavour, cleanup, tmp_path):
    pool = cleanup.enter_context(Octavia(tmp_path / "octavia") if flavour == "octavia" else Pool(flavour == "otc"))
    for address, port, weight in [(ADDRESS, 80, 5), (ADDRESS, 443, 7), ("192.0.2.11", 80, 1)]:
        pool.add_member(address, port, weight)
    return pool


@pytest.fixture
def config(flavour, pool, cleanup, lameduck):
    cloud = cleanup.enter_context(Cloud())
    auth = {"auth_url": f"{cloud.url}/v3", "username": keystone.USER, "password": keystone.PASSWORD}
    entry = {"auth": auth | {"user_domain_name": keystone.DOMAIN, "project_id": keystone.PROJECT}}
    entry |= {"profile": "otc", "elbv3_endpoint_override": pool.url} if flavour == "otc" else {}
    entry |= {"load_balancer_endpoint_override": pool.url}
    file = lameduck.write("clouds.yaml", json.dumps({"clouds": {"shop": entry}}), 0o600)

    def config(keys=f'address = "{ADDRESS}"', pool_id=pool.id):
        return step(f'openstack_pool = {{ pool = "{pool_id}", clouds_file = "{file}", {keys} }}')

    return config


def settle_each_change(pool, process):
    """Plays the balancer, and checks that the command does not end before that has taken a change."""
    while until(lambda: pool.is_pending() or not process.running) and pool.is_pending():
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        pool.settle()
    assert process.wait() == 0


def test_each_weight_goes_to_0_and_comes_back(start_agent, pool, config):
    agent = start_agent(config())
    settle_each_change(pool, agent.spawn("drain"))
    assert pool.weights() == [0, 0, 1]
    agent.restart()
    settle_each_change(pool, agent.spawn("undrain"))
    assert pool.weights() == [5, 7, 1]


def test_a_wrong_pool_or_member_changes_nothing(lameduck, pool, config):
    for text, expected in [
        (config(pool_id="6d2b3f0e-0000-4000-8000-000000000000"), "correct `pool`"),
        (config(f'address = "{ADDRESS}", port = 81'), "is no member"),
        (config("missing_ok = false"), "this machine is no member"),
    ]:
        state, detail = run(lameduck, text)
        assert state == "failed" and expected in detail
    assert run(lameduck, config("missing_ok = true"))[0] == "done"
    assert pool.weights() == [5, 7, 1]


def test_an_ipv6_member_is_found_however_it_is_spelled(start_agent, pool, config):
    pool.add_member("2001:db8:0:0:0:0:0:10", 80, 3)
    agent = start_agent(config('address = "2001:db8::10"'))
    settle_each_change(pool, agent.spawn("drain"))
    assert sorted(pool.weights()) == [0, 1, 5, 7]


def test_the_undo_finds_its_members_whatever_the_address_is_now(start_agent, pool, config):
    agent = start_agent(config() + 'timeout = "1s"\n')
    agent.cli("drain")
    agent.reconfigure(config('address = "192.0.2.99"'))
    settle_each_change(pool, agent.spawn("undrain"))
    assert pool.weights() == [5, 7, 1]


@pytest.mark.parametrize("flavour", ["otc"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_the_undo_covers_the_pool_from_before_a_correction(start_agent, pool, config, cleanup, is_deleted):
    wrong = pool.neighbour = cleanup.enter_context(Pool(is_otc=True))
    wrong.add_member(ADDRESS, 80, 3)
    wrong.persistence = {"type": "HTTP_COOKIE"}
    agent = start_agent(config(pool_id=wrong.id))
    assert agent.cli("drain").returncode == 1
    agent.reconfigure(config())
    agent.cli("drain", check=True)
    assert (wrong.weights(), pool.weights()) == ([0], [0, 0, 1])
    if is_deleted:
        pool.neighbour = None
    agent.cli("undrain", check=True)
    assert (wrong.weights(), pool.weights()) == ([0 if is_deleted else 3], [5, 7, 1])


@pytest.mark.parametrize("flavour", ["stand-in"])
@pytest.mark.parametrize(("field", "value"), [("algorithm", "SOURCE_IP_PORT"), ("provider", "ovn")])
def test_a_balancer_that_ignores_weights_fails_the_step(lameduck, pool, config, field, value):
    setattr(pool, field, value)
    pool.add_member("192.0.2.12", 80, 0)
    state, detail = run(lameduck, config('address = "192.0.2.12"'))
    assert state == "failed" and "ignores weights" in detail


@pytest.mark.parametrize("flavour", ["stand-in"])
def test_session_persistence_fails_the_step_unless_it_is_accepted(lameduck, pool, config):
    pool.persistence = {"type": "HTTP_COOKIE"}
    pool.add_member("192.0.2.12", 80, 0)
    state, detail = run(lameduck, config('address = "192.0.2.12"'))
    assert state == "failed" and "session persistence" in detail
    assert run(lameduck, config('address = "192.0.2.12", sticky_ok = true'))[0] == "done"
    assert run(lameduck, config('address = "192.0.2.99", missing_ok = true')) == ("done", "no member")


@pytest.mark.parametrize("flavour", ["stand-in"])
def test_so_does_persistence_that_is_switched_on_after_the_drain(start_agent, pool, config):
    pool.add_member("192.0.2.12", 80, 0)
    agent = start_agent(config('address = "192.0.2.12"'))
    agent.cli("drain", check=True)
    pool.persistence = {"type": "HTTP_COOKIE"}
    assert agent.cli("drain").returncode == 1

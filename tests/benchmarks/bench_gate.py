"""What the gate adds to a drain, and what it asks of the cloud."""

import statistics
import time

import pytest

from rig.wait import until
from standins.openstack import Cloud, HostMachine, Times

ROUNDS = 8


@pytest.mark.parametrize("drain", [0, 4])
def test_the_gates_own_time(lameduck, start_agent, tmp_path, record, drain):
    """Runs the whole gate, power-off included, against a cloud with no delays and one step that sleeps.

    The agent polls at its default 2 s, and the machine is off the moment the agent takes that request. The figure is
    the gate's run time less the step's, in rounds that start all over the polling period. The rate counts calls about
    the server.
    """
    seconds, rates = [], []
    with Cloud(Times(cache=0, notice_off=0)) as cloud:
        for index in range(ROUNDS):
            server = cloud.add(machine := HostMachine(tmp_path / f"tty{index}"))
            config = f'[openstack]\nmetadata_url = "{server.service.url}"\nconsole = "{machine.device}"'
            machine.agent = start_agent(f'{config}\n[[step]]\nname = "work"\nrun = "sleep {drain}"')
            # The pause after the first poll is a short one.
            until(lambda: len(server.service.requests) >= 2, interval=0.005)  # noqa: B023
            time.sleep(2 * index / ROUNDS)
            started = time.monotonic()
            lameduck.run("gate", "openstack", "--server", server.id, env=cloud.variables(), check=True)
            seconds.append(time.monotonic() - started - drain)
            calls = cloud.calls_for(server)
            rates.append((len(calls) - 1) / (calls[-1].at - calls[0].at))
    for name, figure in [("mean", statistics.mean(seconds)), ("worst", max(seconds))]:
        record(f"Time that the gate adds to a drain of {drain} s, {name}", figure, "s", at_most=5)
    record(f"Its API calls during a drain of {drain} s", max(rates), "a second", at_most=1)

"""The other tests rely on a guest being the systemd that they asked for."""

import pytest


@pytest.mark.parametrize("systemd", [247, 252, 257])
def test_a_guest_runs_the_systemd_asked_for(start_guest, systemd):
    guest = start_guest(systemd)

    assert guest.run("systemctl show --value -p Version").stdout.startswith(str(systemd))
    assert guest.run("systemctl is-system-running").stdout == "running\n"

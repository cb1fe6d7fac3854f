"""Real systemd guests under QEMU."""

from rig.guest.channels import GuestOff
from rig.guest.machine import Guest

__all__ = ["Guest", "GuestOff"]

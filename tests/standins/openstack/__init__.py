"""Keystone, Nova and the metadata service, with the differences of Open Telekom Cloud."""

from standins.openstack.cloud import Cloud
from standins.openstack.server import HostMachine, Instance, Times

__all__ = ["Cloud", "HostMachine", "Instance", "Times"]

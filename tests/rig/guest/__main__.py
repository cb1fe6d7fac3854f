"""Builds every image and snapshot ahead of time, so that no test spends its timeout on one."""

from concurrent.futures import ThreadPoolExecutor

from rig.guest.image import DEFAULT_SYSTEMD, SUITES, root_image
from rig.guest.machine import snapshot

with ThreadPoolExecutor(2) as pool:
    builds = [pool.submit(snapshot, systemd) for systemd in SUITES]
    builds.append(pool.submit(root_image, DEFAULT_SYSTEMD, cloud_init=True))
    for build in builds:
        build.result()

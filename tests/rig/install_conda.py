"""install_conda.py LIST PREFIX: installs the conda-forge packages that LIST names, with no conda on the machine."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def install_packages(names: list[str], prefix: Path) -> None:
    downloads = prefix.parent / "conda-downloads"
    gateway = Gateway(cache_dir=downloads / "index")
    records = await solve(["conda-forge"], names, gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_packages(Path(sys.argv[1]).read_text().split(), Path(sys.argv[2])))
    # Skips the interpreter's teardown: a thread of rattler's may still be inside Python, and would crash the process.
    os._exit(0)

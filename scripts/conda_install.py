"""Install packages of conda-forge into a folder, to be run from PREFIX.

conda_install.py SUBDIR FOLDER PREFIX CACHE SPEC...
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def main(subdir: str, folder: str, prefix: str, cache: str, *specs: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=Path(cache)),
        platforms=[subdir, "noarch"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        folder,
        Path(cache),
        platform=rattler.Subdir(subdir),
        show_progress=False,
        alternative_target_prefix=prefix,
    )


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads outlive their work, and can crash a Python that is shutting down.

"""Install conda-forge's Python into a folder, to be run from /usr/local.

conda_python.py VERSION FOLDER CACHE
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def main(version: str, folder: str, cache: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"python={version}", "pip"],
        gateway=rattler.Gateway(cache_dir=Path(cache)),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, Path(cache), show_progress=False, alternative_target_prefix="/usr/local"
    )


asyncio.run(main(*sys.argv[1:]))

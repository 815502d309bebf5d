"""Packages of conda-forge, unpacked once and kept."""

from collections.abc import Sequence
from pathlib import Path

from smokehouse.files import link_or_copy, scratch_folder, sha256_of, write_text
from smokehouse.image.splice import cache
from smokehouse.wheels import conda
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.store import fetch
from smokehouse.wheels.wheel import CondaPackage


def unpacked_parts(packages: Sequence[CondaPackage], catalog: Catalog) -> Path:
    """A folder with one folder for each part."""
    listing = conda.listing(packages)

    def make(folder: Path) -> None:
        with scratch_folder() as work:
            write_text(work / "packages.json", listing)
            for package in packages:
                link_or_copy(fetch(package, catalog), work / package.file)
            arguments = ("unpack", work / "packages.json", work, folder / "parts")
            conda.run_script("unpack the packages of conda-forge", *arguments)

    entry = cache.entry_for("conda", listing, sha256_of(conda.SCRIPT))
    cache.ensure(entry, make, anew=False)
    return entry / "parts"

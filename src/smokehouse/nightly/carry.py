"""Keep failures from night to night: each rebuilds the same digest, and starts with no results."""

import shutil
from pathlib import Path

from smokehouse.matrix.stack import Matrix
from smokehouse.release.publish import Publisher
from smokehouse.results import results_folder


def carry_failures(matrix: Matrix, folder: Path) -> None:
    """The first release's workflow kept them in `folder`, and still saves and restores that."""
    folder.mkdir(parents=True, exist_ok=True)
    publisher = Publisher(matrix.repository(), dry_run=False)
    for stack in matrix.buildable:
        if (folder / stack.name).is_dir():
            shutil.copytree(folder / stack.name, results_folder(stack), dirs_exist_ok=True)
        publisher.exchange_failures(stack)

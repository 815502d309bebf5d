"""Keep failures from night to night: each rebuilds the same digest, and starts with no results."""

import shutil
from datetime import timedelta
from pathlib import Path

from smokehouse.matrix.stack import Matrix, Stack
from smokehouse.results import now, results_folder, unique_name
from smokehouse.results.builds import builds_of
from smokehouse.results.cells import Cell, cells_of

KEPT_FOR = timedelta(days=30)  # a failure of an image that is no longer built


def carry_failures(matrix: Matrix, folder: Path) -> int:
    """Bring the folder's results in, then leave in it the last failure of each check and image."""
    folder.mkdir(parents=True, exist_ok=True)
    count = 0
    for stack in matrix.stacks:
        kept, results = folder / stack.name, results_folder(stack)
        earlier = list(kept.glob("*.json"))
        for path in earlier:
            results.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, results / path.name)
        for cell in _last_failures(stack):
            cell.write(kept / unique_name(cell.target, cell.time))
            count += 1
        for path in earlier:
            path.unlink()
    return count


def _last_failures(stack: Stack) -> list[Cell]:
    built = {digest for build in builds_of(stack) for digest in build.digests}
    last: dict[tuple[str, str, str], Cell] = {}
    for cell in cells_of(stack):
        if not cell.image:
            continue
        # With no build tonight, there is no telling which images are still built.
        is_current = not built or cell.image.is_one_of(built) or not cell.image.digest
        if is_current or now() - cell.time < KEPT_FOR:
            for check in cell.checks:
                if check.outcome == "fail":
                    last[cell.image.digest or cell.image.id, cell.target, check.name] = cell
    return list({id(cell): cell for cell in last.values()}.values())

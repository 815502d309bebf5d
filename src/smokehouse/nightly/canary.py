"""What a stack would be if it were resolved today, and whether that would work."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from packaging.version import Version

from smokehouse.audit.findings import Verdict, verdict_after
from smokehouse.errors import Broken, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.image.request import Options
from smokehouse.lock.changes import changes
from smokehouse.lock.culprits import Culprit, culprits
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.pins import PIN_KEYS, Pin
from smokehouse.matrix.stack import Stack
from smokehouse.nightly.trials import Search, Trials
from smokehouse.progress import Progress
from smokehouse.release.gate import once
from smokehouse.results.cells import Cell, combined
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import Sources

_VERDICTS: dict[str, Verdict] = {"pass": "clear", "fail": "broken", "not-run": "unknown"}


@dataclass(frozen=True)
class Forecast:
    stack: str
    vllm: str | None
    is_newest: bool
    verdict: Verdict
    moved: list[str]
    causes: list[str]
    served_on: str | None = None  # the virtual card
    culprits: list[Culprit] = field(default_factory=list)
    remark: str | None = None  # why no culprit is named
    day: str | None = None  # unless it is today
    trials: int = 1  # how many sets of wheels were probed

    @property
    def line(self) -> str | None:
        """What to add to the stack."""
        pins = ", ".join(f'"{culprit.pin}"' for culprit in self.culprits)
        return f"packages: [{pins}]" if pins else None

    @property
    def title(self) -> str:
        if not self.is_newest:
            return f"{self.stack} as of {self.day or 'today'}"
        return ", ".join(filter(None, (f"{self.stack} with the newest vLLM", self.vllm)))


def trials(locked: list[tuple[Stack, Lock]], only: str | None) -> list[tuple[Stack, Lock, bool]]:
    """Each stack as of today, then one with the newest vLLM, which the flag tells apart."""
    chosen = []
    if only != "newest":
        chosen += [(stack, lock, False) for stack, lock in locked]
    if only != "today" and locked:
        chosen.append((*_furthest_ahead(locked), True))
    return chosen


def _furthest_ahead(locked: Iterable[tuple[Stack, Lock]]) -> tuple[Stack, Lock]:
    """The stack that the newest vLLM would succeed."""

    def rank(pair: tuple[Stack, Lock]) -> tuple[bool, Version]:
        stack, lock = pair
        return stack.is_gpu, Version(lock.vllm_version or "0")

    return max(locked, key=rank)


def _unpinned(stack: Stack, sources: Sources) -> Stack:
    """Pinned to the newest vLLM, so that the resolver cannot settle for an older one."""
    offers = Catalog(replace(stack, indexes={}), sources).on_indexes("vllm")
    usable = (offer for offer in offers if not (offer.yanked or offer.version.is_prerelease))
    versions = [offer.version for offer in usable]
    if not versions:
        raise Unavailable("the index has no release of vLLM.", "check the index.")
    named = set(PIN_KEYS.values())
    newest = Pin("vllm", f"=={max(versions)}")
    own_packages = [pin for pin in stack.pins if pin.name not in named]
    return replace(
        stack,
        pins=(newest, *own_packages),
        overrides=tuple(pin for pin in stack.overrides if pin.name not in named),
        constraints=tuple(pin for pin in stack.constraints if pin.name not in named),
        indexes={n: index for n, index in stack.indexes.items() if "vllm" not in index.packages},
        cuda=None,
    )


def _in_folder(stack: Stack, lock: Lock, folder: Path, day: date) -> Stack:
    """Beside a matrix in a scratch folder, so that no lock and no result is touched."""

    def absolute(file: str) -> str:
        return file and str((stack.matrix_file.parent / Path(file).expanduser()).absolute())

    models = {
        name: model.model_copy(
            update={key: absolute(getattr(model, key)) for key in ("path", "requests")}
        )
        for name, model in stack.models.items()
    }
    return replace(
        stack,
        matrix_file=folder / stack.matrix_file.name,
        lines={},
        base=lock.base,
        template=None,
        source=stack.source.model_copy(update={"patches": [*map(absolute, stack.source.patches)]}),
        patches={name: list(map(absolute, files)) for name, files in stack.patches.items()},
        models=models,
        as_of="none" if stack.as_of == "none" else day,
        bake=False,
        sign=None,
    )


def forecast(
    stack: Stack,
    lock: Lock,
    is_newest: bool,
    day: date | None,
    sources: Sources,
    options: Options,
    progress: Progress,
) -> Forecast:
    with scratch_folder() as folder:
        trial = _in_folder(stack, lock, folder, day or today())
        try:
            trial = _unpinned(trial, sources) if is_newest else trial
            tried = Trials(trial, folder, sources, options, progress)
            with progress.step(f"Resolving {stack.name}"):
                new = tried.resolve()
            progress.note(f"Trying {stack.name} with vLLM {new.vllm_version or 'from source'}.")
            cells = tried.run(new)
        except (Broken, Unavailable) as error:
            return Forecast(stack.name, None, is_newest, verdict_after(error), [], [error.message])
        moved = changes(lock, lock.model_copy(update={"packages": new.packages}))
        found = _judged(stack, new, is_newest, cells)
        found = replace(found, moved=moved, day=str(day) if day else None)
        if found.verdict != "broken" or not moved or is_newest:
            return found
        search = Search(tried, lock, new, tried.first_fault(cells), progress)
        try:
            found = _with_culprits(found, tried.releases_between(lock, new), search)
        except Unavailable as error:
            found = replace(found, remark=f"The search for its cause stopped: {error.message}")
        return replace(found, trials=len(search.outcomes))


def _judged(stack: Stack, lock: Lock, is_newest: bool, cells: list[Cell]) -> Forecast:
    """It is clear once it imports. Whether it also served is said beside that."""
    outcome = combined(cell.outcome("import") for cell in cells)
    causes = []
    for cell in cells:
        own = (c for c in cell.checks if outcome == "fail" or c.rung in ("audit", "import"))
        deciding = (check for check in own if check.outcome == outcome != "pass")
        causes += [(cell.target, f"{check.name}: {check.detail}") for check in deciding]
    served = (cell.virtual_card for cell in cells if cell.rungs.get("launch") == "pass")
    return Forecast(
        stack=stack.name,
        vllm=lock.vllm_version or None,
        is_newest=is_newest,
        verdict=_VERDICTS[outcome],
        moved=[],
        causes=[f"on {', '.join(targets)}, {cause}" for targets, cause in once(causes)],
        served_on=next((card.name for card in served if card), None),
    )


def _with_culprits(found: Forecast, releases: dict[str, list[str]], search: Search) -> Forecast:
    if search.breaks({}):
        remark = "The locked wheels fail here too, so nothing that moved is the cause."
        return replace(found, remark=remark)
    if named := culprits(releases, search):
        return replace(found, culprits=named)
    return replace(found, remark="No new version explains it. A package that came or went may.")

"""What a stack would be if it were resolved today, and whether that would work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from smokehouse.audit.findings import Verdict, verdict_after
from smokehouse.errors import Broken, Unavailable
from smokehouse.files import scratch_folder
from smokehouse.image.context import context_of
from smokehouse.image.request import Options
from smokehouse.image.workshop import ContainerWorkshop
from smokehouse.lock.changes import changes
from smokehouse.lock.dates import today
from smokehouse.lock.lockfile import Lock
from smokehouse.lock.update import Upgrade, updated_lock
from smokehouse.matrix.pins import PIN_KEYS, Pin
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.cells import combined
from smokehouse.smoke.climb import Climber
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

    @property
    def title(self) -> str:
        if not self.is_newest:
            return f"{self.stack} as of today"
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
    versions = [
        offer.version for offer in offers if not (offer.yanked or offer.version.is_prerelease)
    ]
    if not versions:
        raise Unavailable("the index has no release of vLLM.", "check the index.")
    named = set(PIN_KEYS.values())
    newest = Pin("vllm", f"=={max(versions)}")
    own_packages = [pin for pin in stack.pins if pin.name not in named]
    return replace(
        stack,
        pins=(newest, *own_packages),
        overrides=tuple(pin for pin in stack.overrides if pin.name not in named),
        indexes={n: index for n, index in stack.indexes.items() if "vllm" not in index.packages},
        cuda=None,
    )


def forecast(
    stack: Stack,
    lock: Lock,
    is_newest: bool,
    sources: Sources,
    options: Options,
    progress: Progress,
) -> Forecast:
    """The work is done beside a matrix in a scratch folder, so no lock and no result is touched."""
    with scratch_folder() as folder:

        def absolute(files: Sequence[str]) -> list[str]:
            return [str((stack.matrix_file.parent / file).absolute()) for file in files]

        trial = replace(
            stack,
            matrix_file=folder / stack.matrix_file.name,
            lines={},
            base=lock.base,
            template=None,
            source=stack.source.model_copy(update={"patches": absolute(stack.source.patches)}),
            patches={name: absolute(files) for name, files in stack.patches.items()},
            as_of="none" if stack.as_of == "none" else today(),
        )
        try:
            trial = _unpinned(trial, sources) if is_newest else trial
            with progress.step(f"Resolving {stack.name}"):
                workshop = ContainerWorkshop(options, progress)
                new = updated_lock(trial, Catalog(trial, sources), None, Upgrade(), workshop)
            context_of(trial, new).write()
            # A source build takes an engine. Anything else is quicker in a virtual environment.
            engine = Engine() if new.source else None
            climber = Climber(engine, sources, options, progress, rungs=("audit", "import"))
            cells = climber.climb(trial, new, trial.targets)
        except (Broken, Unavailable) as error:
            return Forecast(stack.name, None, is_newest, verdict_after(error), [], [error.message])
    outcome = combined(cell.reached("import") for cell in cells)
    causes: dict[str, list[str]] = {}
    for cell in cells:
        for check in cell.checks:
            if check.rung in ("audit", "import") and check.outcome == outcome != "pass":
                causes.setdefault(f"{check.name}: {check.detail}", []).append(cell.target)
    return Forecast(
        stack.name,
        new.vllm_version or None,
        is_newest,
        _VERDICTS[outcome],
        changes(lock, lock.model_copy(update={"packages": new.packages})),
        [f"on {', '.join(targets)}, {cause}" for cause, targets in causes.items()],
    )

"""Run the probes in an image."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from smokehouse.image.contents import CACHE
from smokehouse.matrix.stack import Stack
from smokehouse.oci.engine import Container, Engine, NotStarted
from smokehouse.run.plan import ARBITRARY_UID, MODELS
from smokehouse.run.protocol import Plan
from smokehouse.run.runners import card_of, compiled_entry
from smokehouse.run.runners.host import homes
from smokehouse.run.shipping import ARGUMENTS, FOLDER, probe_files
from smokehouse.virtual_gpu.description import Card

MODELS_HINT = "A model is mounted from its `path`, which takes an engine on this machine."


@dataclass(frozen=True)
class ContainerRunner:
    engine: Engine
    key: str  # the image's id
    is_ours: bool = True  # If not, its entrypoint and its homes are unknown.
    gpus: Sequence[str] = ()  # none means all
    models: Mapping[str, Path] = field(default_factory=dict)  # by their place inside
    cache: Path | None = None  # the archive that /cache is kept in, if not the usual one
    signer: str = ""  # What came from a registry unsigned is not kept for a matrix that signs.

    @property
    def entrypoint(self) -> Sequence[str]:
        return self.engine.entrypoint(self.key) if self.is_ours else ()

    @property
    def resources(self) -> tuple[int, int]:
        return self.engine.cores, self.engine.memory

    @cached_property
    def is_emulated(self) -> bool:
        return self.engine.arch_of(self.key) != self.engine.arch

    def end_runs(self) -> None:
        self.engine.end_runs()

    def archive_for(self, card: Card) -> Path:
        return self.cache or compiled_entry((self.key, self.signer), card).with_suffix(".tar")

    def output(self, plan: Plan) -> Iterator[str]:
        """The lower rungs run as the image's user, and the others as any user."""
        command = ["python3", *ARGUMENTS, f"{FOLDER}/scratch"]
        container = Container(self.key, command, (FOLDER, CACHE))
        if not self.is_ours:
            plan = replace(plan, variables={**plan.variables, **homes(f"{CACHE}/home")})
        elif plan.part("launch", "forward").probes:
            container = replace(container, user=f"{ARBITRARY_UID}:{ARBITRARY_UID}")
        if card := card_of(plan):
            container = replace(container, kept={CACHE: self.archive_for(card)})
        if plan.part("forward").probes:
            container = replace(container, binds=self.models if self.engine.is_local else {})
            if any(known.capability for known in plan.targets.values()):
                return self._with_gpus(container, plan)
        return self._lines(container, plan)

    def _with_gpus(self, container: Container, plan: Plan) -> Iterator[str]:
        """If the engine has none to give, the probes run without, and say why."""
        try:
            yield from self._lines(replace(container, gpus=self.gpus), plan)
        except NotStarted as refusal:
            why = f"the engine gives a container no GPU ({refusal.reason})"
            targets = {name: replace(known, why_no_gpu=why) for name, known in plan.targets.items()}
            yield from self._lines(container, replace(plan, targets=targets))

    def _lines(self, container: Container, plan: Plan) -> Iterator[str]:
        files = probe_files(plan) | {"scratch/": b""}
        return _as_lines(self.engine.run(container, files, plan.longest_run))


def _as_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    line = bytearray()
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield (line + end).decode(errors="replace")
            line.clear()
        line += rest
    yield line.decode(errors="replace")


def model_mounts(stack: Stack) -> dict[str, Path]:
    paths = {name: stack.model_folder(name) for name, model in stack.models.items() if model.path}
    return {f"{MODELS}/{name}": path.resolve() for name, path in paths.items() if path.is_dir()}

"""Which probes a stack's cells get on each rung. The probes read the plan as JSON."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.audit import system_of
from smokehouse.engines.vllm.layout import (
    LAYOUT,
    name_in_version,
)
from smokehouse.engines.vllm.serve_arguments import OURS, ServeArguments
from smokehouse.engines.vllm.start import fallback_of
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.systems import System, numbers
from smokehouse.hardware.targets import Target, usual_product
from smokehouse.image import contents
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.models.local import Files
from smokehouse.probes.watch import LONGEST
from smokehouse.results.cells import RUNGS, Rung
from smokehouse.smoke.revisions import revision_of
from smokehouse.virtual_gpu import cards

# Seconds that a probe may go without progress. On a card, torch.compile is silent for minutes.
DEADLINES: dict[Rung, float] = {"import": 300, "compile": 900, "launch": 900, "forward": 900}
ON_VIRTUAL_CARD = "launch-"  # before the name of a forward check, it names the same on that rung
ARGUMENTS = ("-m", "smokehouse.probes", "plan.json")
FOLDER = "/smokehouse-probes"
MODELS = "/smokehouse-models"
ARBITRARY_UID = 54321
_GENERAL, _OF_VLLM = "smokehouse.probes", "smokehouse.engines.vllm.probes"
_KERNELS = {
    "flash-attn": f"{_OF_VLLM}.forward.flash_attention",
    "flashinfer": f"{_GENERAL}.forward.flashinfer_attention",
    "xformers": f"{_GENERAL}.forward.xformers_attention",
    "triton": f"{_OF_VLLM}.forward.triton_attention",
    "cpu": f"{_OF_VLLM}.forward.cpu_attention",
}
WEIGHTLESS = f"{_OF_VLLM}.forward.weightless"
PTX_DRIVERS = {isa: first for isa, (_, first) in cuda.PTX_TOOLKITS.items()}

Plan = dict[str, Any]
Probe = dict[str, Any]


@dataclass(frozen=True)
class Environment:
    """Where the probes will run."""

    system: System | None  # what the audit assumed of the image; None in a virtual environment
    # By target, from the audit: its guess of the default backend, and the oldest driver.
    backends: Mapping[str, str | None] = field(default_factory=dict)
    oldest_drivers: Mapping[str, str | None] = field(default_factory=dict)
    deadline: float | None = None
    entrypoint: Sequence[str] = contents.ENTRYPOINT
    models_hint: str = ""  # how to bring the stack's own models there
    model_files: Mapping[str, Files] = field(default_factory=dict)  # those that travel along
    rungs: Sequence[Rung] = RUNGS
    compat_folder: str = compat.FOLDER


def environment_in_image(
    stack: Stack, lock: Lock, report: Report, deadline: float | None
) -> Environment:
    return Environment(
        system=replace(system_of(stack, lock), libraries=frozenset(report.system_libraries)),
        backends={cell.target: cell.backend for cell in report.cells},
        oldest_drivers={cell.target: cell.oldest_driver for cell in report.cells},
        deadline=deadline,
    )


def dtypes_of(target: Target) -> list[str]:
    """The one that a server would use comes first."""
    if not target.is_gpu:
        return ["bfloat16", "float16", "float32"]
    if target.capability >= cuda.LOWEST_WITH_BFLOAT16:
        return ["bfloat16", "float16"]
    return ["float16"]


def _gemma_dtypes(target: Target) -> list[str]:
    """vLLM refuses Gemma-2 in float16, which leaves the older cards float32."""
    return [dtype for dtype in dtypes_of(target) if dtype != "float16"] or ["float32"]


def plan_for(stack: Stack, lock: Lock, targets: Sequence[Target], environment: Environment) -> Plan:
    # Forward comes before launch, which is only for the targets that it found no card of.
    by_rung: dict[Rung, Iterable[Probe]] = {
        "import": _import_probes(stack, lock, environment.system),
        "compile": _compile_probes(environment) if stack.is_gpu else (),
        "forward": _forward_probes(stack, lock, targets, environment) if environment.system else (),
        "launch": _launch_probes(stack, lock, targets, environment) if stack.is_gpu else (),
    }
    return {
        "environment": LAYOUT["variables"]["offline"],
        "targets": {target.name: _known_of(target, stack, lock, environment) for target in targets},
        "probes": [
            {"rung": rung, "deadline": environment.deadline or DEADLINES[rung], **probe}
            for rung, probes in by_rung.items()
            if rung in environment.rungs
            for probe in probes
        ],
    }


def part_of(plan: Plan, rungs: Container[Rung], targets: Mapping[str, Any]) -> Plan:
    """`targets` has what is known of each by now."""
    probes = [probe for probe in plan["probes"] if probe["rung"] in rungs]
    return plan | {"probes": probes, "targets": dict(targets)}


def _known_of(target: Target, stack: Stack, lock: Lock, environment: Environment) -> dict[str, Any]:
    product = usual_product(target)
    driver = _oldest_driver(target, stack, lock, environment.oldest_drivers.get(target.name))
    compat_rule = lock.compat_rule(stack.cuda, environment.compat_folder)
    card, card_driver = (
        cards.card_for(target, stack.target_names),
        stack.drivers.get(target) or driver,
    )
    return {
        "target": target.name,
        "capability": target.capability,
        "needs": f"a GPU of {target}" + (f", such as the {product}" if product else ""),
        "device": "cuda" if target.is_gpu else "cpu",
        "dtypes": dtypes_of(target),
        "shared_memory": cuda.shared_memory(target.capability) if target.is_gpu else None,
        "backend": environment.backends.get(target.name) if target.is_gpu else "cpu",
        "promised": stack.promised_on(target),
        "features": stack.features,
        "fallback": fallback_of(stack, lock),
        "compat": compat_rule,
        "oldest_driver": driver,
        "oldest_cuda": cuda.number_of_driver(driver) if driver else 0,
        "ptx_drivers": PTX_DRIVERS,
        "card": card and card_driver and cards.describe(card, card_driver, 1, compat_rule),
        "on_host": not environment.system,
        "has_toolkit": bool(contents.toolkit(lock)),
    }


def _oldest_driver(target: Target, stack: Stack, lock: Lock, audited: str | None) -> str | None:
    """On an older one, a failure is the machine's. One that the matrix promises is never that."""
    needed = driver_for(audited, 0 if lock.compat and audited else lock.cuda_major(stack.cuda))
    promised = stack.drivers.get(target)
    if needed and promised:
        return min(needed, promised, key=numbers)
    return needed


def driver_for(audited: str | None, cuda_major: int) -> str | None:
    """The oldest that the audit allows, and that the runtime starts on."""
    floors = (audited, cuda.driver_for_runtime(cuda_major) if cuda_major else None)
    return max(filter(None, floors), key=numbers, default=None)


def _probe(name: str, module: str, **expect: Any) -> Probe:
    return {"name": name, "module": module, "revision": revision_of(name), "expect": expect}


def _import_probes(stack: Stack, lock: Lock, system: System | None) -> Iterator[Probe]:
    """The image is one for all targets, so a backend is probed if any of them is promised it."""

    def expected(backend: str, *packages: str) -> bool:
        return stack.is_gpu and (backend in stack.promises or any(map(lock.package, packages)))

    yield _probe(
        "versions",
        f"{_GENERAL}.versions",
        python=lock.python,
        versions=lock.versions,
        hashes={entry.name: entry.sha256 for entry in lock.packages},
        source=lock.source and lock.source.model_dump(mode="json", exclude_none=True),
        patches={w.name: dict(w.patched.patches) for w in lock.wheels if w.patched},
        conda=[package.sha256 for package in lock.conda or ()],
        lock_file=contents.LOCK_IN_IMAGE if system else None,
    )
    if system:
        libraries = sorted(system.libraries)
        yield _probe(
            "system",
            f"{_GENERAL}.system",
            glibc=system.glibc,
            glibcxx=system.glibcxx,
            libraries=libraries,
        )
    yield _probe("device", f"{_OF_VLLM}.device", cuda=stack.cuda)
    yield _probe("extensions", f"{_OF_VLLM}.extensions")
    if stack.is_gpu:
        yield _probe(
            "flash-attn-op", f"{_OF_VLLM}.flash_attention", promised=expected("flash-attn")
        )
    if expected("flashinfer", "flashinfer-python", "flashinfer"):
        yield _probe("flashinfer-wrappers", f"{_OF_VLLM}.flashinfer_wrappers")
    if expected("xformers", "xformers"):
        yield _probe("xformers-operators", f"{_GENERAL}.xformers_operators")
    if expected("triton"):
        yield _probe("triton-backend", f"{_OF_VLLM}.triton_backend")
    yield _probe("server", f"{_OF_VLLM}.server")


def _compile_probes(environment: Environment) -> Iterator[Probe]:
    yield _probe("selector", f"{_OF_VLLM}.selector")
    yield _probe("toolchain", f"{_GENERAL}.compiling.toolchain")
    # In a virtual environment the compilers are the host's, whose faults are not the stack's.
    needs = {} if environment.system else {"needs": "toolchain"}
    users = {"with": ["flashinfer", "flashinfer-sampler"]}
    yield _probe("flashinfer-module", f"{_GENERAL}.compiling.flashinfer_module") | users | needs
    yield _probe("triton-kernel", f"{_OF_VLLM}.triton_kernel") | needs


def _built_in_probes(
    stack: Stack, targets: Sequence[Target], environment: Environment
) -> Iterator[Probe]:
    """What the launch and the forward rung both run."""
    for backend, module in _KERNELS.items():
        yield _probe(f"kernel-{backend}", module) | {"with": [backend]}
    for target in targets:
        only = {"targets": [target.name]}
        for wanted in (None, *stack.promised_on(target)):
            for kind, dtypes in (("llama", dtypes_of(target)), ("gemma2", _gemma_dtypes(target))):
                for dtype in dtypes:
                    name = f"{kind}-{wanted or 'default'}-{dtype}"
                    probe = _probe(
                        name, f"{_OF_VLLM}.forward.model", kind=kind, dtype=dtype, wanted=wanted
                    )
                    yield probe | only | {"unless_default": wanted}
        yield _serving_probe("serving", environment, dtype=dtypes_of(target)[0]) | only


def _serving_probe(name: str, environment: Environment, **expect: Any) -> Probe:
    started_by = {"entrypoint": environment.entrypoint, "uid": ARBITRARY_UID}
    return _probe(name, f"{_OF_VLLM}.forward.serving", **started_by, **expect)


def _forward_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], environment: Environment
) -> Iterator[Probe]:
    yield _probe("hardware", f"{_GENERAL}.forward.hardware")
    needs = {"needs": "hardware"}
    yield from (probe | needs for probe in _built_in_probes(stack, targets, environment))
    for probe in _own_model_probes(stack, lock, targets, environment, "forward"):
        yield probe | needs


def _own_model_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], environment: Environment, rung: Rung
) -> Iterator[Probe]:
    """The forward rung reads a model's weights, where it has any."""
    named_cards = set(map(cards.card_named, stack.target_names))
    for name, model in stack.models.items():
        own = model.model_dump(include={"args", "gpus", "prompt", "expect"})
        own |= {
            "path": lock.source_of(model),
            "needs_weights": rung == "forward" and model.may_have_weights,
        }
        own |= {"folder": f"{MODELS}/{name}", "hint": environment.models_hint}
        attached = {} if own["needs_weights"] else environment.model_files.get(name, {})
        if attached:
            own["folder"] = f"models/{name}"
        arguments = ServeArguments(tuple(model.args)).without(*OURS).words
        probe = _serving_probe(f"model-{name}", environment, model=own)
        probe["expect"] |= {"args": arguments, "gpus": model.gpus}
        probe["attached"] = {f"{own['folder']}/{file}": path for file, path in attached.items()}
        if rung == "launch":
            probe["module"] = WEIGHTLESS
        for target in targets:
            if target.name in (model.targets or [target.name]):
                is_named = cards.card_for(target, stack.target_names) in named_cards
                expect = probe["expect"] | {"memory_is_assumed": rung == "launch" and not is_named}
                yield probe | {"targets": [target.name], "expect": expect}


def card_probe(**expect: Any) -> Probe:
    return _probe(f"{ON_VIRTUAL_CARD}card", f"{_GENERAL}.launch.card", **expect)


def _launch_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], environment: Environment
) -> Iterator[Probe]:
    yield card_probe()
    version, roles = lock.vllm_version or "0", LAYOUT["roles"]["preloaded"]
    preload = [name_in_version(version, "modules", role) for role in roles]
    built_in = (
        probe | {"preload": preload} for probe in _built_in_probes(stack, targets, environment)
    )
    for probe in (*built_in, *_own_model_probes(stack, lock, targets, environment, "launch")):
        yield probe | {
            "name": ON_VIRTUAL_CARD + probe["name"],
            "needs": "virtual_card",
            "expect": probe["expect"] | {"on_virtual_card": True},
        }


def longest_run(plan: Plan) -> float:
    runs = (
        len(probe.get("targets", plan["targets"])) * (LONGEST * probe["deadline"] + 5)
        for probe in plan["probes"]
    )
    return float(60 + sum(runs))

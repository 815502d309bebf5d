"""Which probes run: for a stack's cells on each rung, or for one model on one virtual card."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from smokehouse.audit.findings import Report
from smokehouse.engines.vllm.audit import system_of
from smokehouse.engines.vllm.layout import LAYOUT, name_in_version
from smokehouse.engines.vllm.serve_arguments import ServeArguments
from smokehouse.engines.vllm.start import fallback_of
from smokehouse.engines.vllm.symptoms import FIGURES
from smokehouse.hardware import compat, cuda
from smokehouse.hardware.systems import numbers
from smokehouse.hardware.targets import Target, usual_product
from smokehouse.image import contents
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack
from smokehouse.models import Files
from smokehouse.results.cells import ON_VIRTUAL_CARD, RUNGS, Rung, revision_of
from smokehouse.run.protocol import (
    SEQUEL,
    AssumedSystem,
    Known,
    Locked,
    PageHints,
    Plan,
    Probe,
    Serving,
    TinyModel,
    UserModel,
)
from smokehouse.run.serving import attached_as, serving_with
from smokehouse.virtual_gpu import cards

MODELS = "/smokehouse-models"
ARBITRARY_UID = 54321
_IMPORT_DEADLINE = 300  # Above that rung it is longer, since torch.compile is silent for minutes.
_WHOLE_LOG = 2**23  # bytes
_GENERAL, _OF_VLLM = "smokehouse.probes", "smokehouse.engines.vllm.probes"
_KERNELS = {
    "flash-attn": f"{_OF_VLLM}.forward.kernels:flash_attn",
    "flashinfer": f"{_GENERAL}.forward.kernels:flashinfer",
    "xformers": f"{_GENERAL}.forward.kernels:xformers",
    "triton": f"{_OF_VLLM}.forward.kernels:triton",
    "cpu": f"{_OF_VLLM}.forward.kernels:cpu",
}
_SERVING = f"{_OF_VLLM}.forward.serving:run"
_WEIGHTLESS = f"{_OF_VLLM}.forward.weightless:run"
_NUMBERS = f"{_OF_VLLM}.forward.own_numbers:run"
CARD = Probe("launch", f"{ON_VIRTUAL_CARD}card", f"{_GENERAL}.cards:virtual_card")


@dataclass(frozen=True)
class Conditions:
    """Where the probes will run, and what is asked of them."""

    report: Report  # of the audit, with its guess of each target's backend and oldest driver
    in_image: bool = True  # or else in a virtual environment
    deadline: float | None = None
    entrypoint: Sequence[str] = contents.ENTRYPOINT
    models_hint: str = ""  # how to bring the stack's own models there
    model_files: Mapping[str, Files] = field(default_factory=dict)  # those that travel along
    judges: Mapping[str, Files] = field(default_factory=dict)  # see judge_wheels.py
    rungs: Sequence[Rung] = RUNGS
    compat_folder: str = compat.FOLDER


def _dtypes_of(target: Target) -> tuple[str, ...]:
    """The one that a server would use comes first."""
    if not target.is_gpu:
        return "bfloat16", "float16", "float32"
    if target.capability >= cuda.LOWEST_WITH_BFLOAT16:
        return "bfloat16", "float16"
    return ("float16",)


def plan_for(stack: Stack, lock: Lock, targets: Sequence[Target], conditions: Conditions) -> Plan:
    # Forward comes before launch, which is only for the targets that it found no card of.
    probes = list(_import_probes(stack, lock, conditions))
    if stack.is_gpu:
        probes += _compile_probes(conditions)
    if conditions.in_image:
        probes += _forward_probes(stack, lock, targets, conditions)
    if stack.is_gpu:
        probes += _launch_probes(stack, lock, targets, conditions)
    wanted = tuple(_settled(each, conditions) for each in probes if each.rung in conditions.rungs)
    known = {target.name: _known_of(target, stack, lock, conditions) for target in targets}
    return Plan(wanted, known, LAYOUT["variables"]["offline"])


def _settled(probe: Probe, conditions: Conditions) -> Probe:
    usual = _IMPORT_DEADLINE if probe.rung == "import" else probe.deadline
    probe = replace(probe, revision=revision_of(probe.name), deadline=conditions.deadline or usual)
    return _with_numbers(probe) if probe.function == _WEIGHTLESS else probe


def _with_numbers(probe: Probe) -> Probe:
    """A model that has served at its full size is served again, with weights."""
    sequel = replace(probe, name=probe.name + SEQUEL, function=_NUMBERS, attached={})
    hints = PageHints(LAYOUT["default-page"], FIGURES["page"])
    return replace(probe, sequel=sequel, page_hints=hints)


def plan_for_serving(
    known: Known,
    serving: Serving,
    gpus: int,
    files: Files,
    seconds: float | None,
    variables: Mapping[str, str],
    deadline: float | None = None,
) -> Plan:
    """One model on virtual cards, and nothing else. `seconds` bounds each start."""
    model = Probe("launch", "model", _WEIGHTLESS, expect=serving, gpus=gpus, log_bytes=_WHOLE_LOG)
    model = replace(model, longest=seconds, deadline=deadline or model.deadline)
    model = _on_virtual_card(replace(model, attached=attached_as("", files)))
    probes = (replace(CARD, gpus=gpus), _with_numbers(model))
    return Plan(probes, {known.target: known}, {**variables, **LAYOUT["variables"]["offline"]})


def _known_of(target: Target, stack: Stack, lock: Lock, conditions: Conditions) -> Known:
    audited = next((each for each in conditions.report.cells if each.target == target.name), None)
    driver = _oldest_driver(target, stack, lock, audited.oldest_driver if audited else None)
    guessed = audited.backend if audited else None
    compat_rule = lock.compat_rule(stack.cuda, conditions.compat_folder)
    product, card = cards.card_for(target, stack.target_names), None
    if product and (card_driver := stack.drivers.get(target) or driver):
        card = cards.describe(product, card_driver, 1, compat_rule)
    return Known(
        target=target.name,
        capability=target.capability,
        product=usual_product(target),
        cuda=stack.cuda,
        dtypes=_dtypes_of(target),
        shared_memory=cuda.shared_memory(target.capability) if target.is_gpu else 0,
        backend=guessed if target.is_gpu else "cpu",
        promised=tuple(stack.promised_on(target)),
        features=tuple(stack.features),
        fallback=fallback_of(stack, lock),
        compat=compat_rule,
        oldest_driver=driver,
        oldest_cuda=cuda.number_of_driver(driver) if driver else 0,
        card=card,
        on_host=not conditions.in_image,
        has_toolkit=bool(contents.toolkit(lock)),
    )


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


def _import_probes(stack: Stack, lock: Lock, conditions: Conditions) -> Iterator[Probe]:
    """The image is one for all targets, so a backend is probed if any of them is promised it."""

    def expected(backend: str, *packages: str) -> bool:
        return stack.is_gpu and (backend in stack.promises or any(map(lock.package, packages)))

    locked = Locked(
        python=lock.python,
        versions=lock.versions,
        hashes={entry.name: entry.sha256 for entry in lock.packages},
        patches={w.name: dict(w.patched.patches) for w in lock.wheels if w.patched},
        source=lock.source.model_dump(mode="json", exclude_none=True) if lock.source else None,
        conda=tuple(package.sha256 for package in lock.conda or ()),
        lock_file=contents.LOCK_IN_IMAGE if conditions.in_image else None,
    )
    yield Probe("import", "versions", f"{_GENERAL}.contents:versions", expect=locked)
    if conditions.in_image:
        system = system_of(stack, lock)
        assumed = AssumedSystem(system.glibc, system.glibcxx, conditions.report.system_libraries)
        yield Probe("import", "system", f"{_GENERAL}.contents:system", expect=assumed)
    yield Probe("import", "device", f"{_OF_VLLM}.imports:device")
    yield Probe("import", "extensions", f"{_OF_VLLM}.extensions:extensions")
    if stack.is_gpu:
        is_promised = expected("flash-attn")
        yield Probe(
            "import", "flash-attn-op", f"{_OF_VLLM}.extensions:flash_attn_op", expect=is_promised
        )
    if expected("flashinfer", "flashinfer-python", "flashinfer"):
        yield Probe("import", "flashinfer-wrappers", f"{_OF_VLLM}.imports:flashinfer_wrappers")
    if expected("xformers", "xformers"):
        yield Probe("import", "xformers-operators", f"{_GENERAL}.xformers_operators:run")
    if expected("triton"):
        yield Probe("import", "triton-backend", f"{_OF_VLLM}.imports:triton_backend")
    yield Probe("import", "server", f"{_OF_VLLM}.imports:server")


def _compile_probes(conditions: Conditions) -> Iterator[Probe]:
    yield Probe("compile", "selector", f"{_OF_VLLM}.compiling:selector")
    yield Probe("compile", "toolchain", f"{_GENERAL}.compilers:toolchain")
    module, users = f"{_GENERAL}.compilers:flashinfer_module", ("flashinfer", "flashinfer-sampler")
    for probe in (
        Probe("compile", "flashinfer-module", module, backends=users),
        Probe("compile", "triton-kernel", f"{_OF_VLLM}.compiling:triton_kernel"),
    ):
        # In a virtual environment the compilers are the host's, whose faults are not the stack's.
        yield probe if conditions.in_image else replace(probe, needs="has_compilers")


def _built_in_probes(
    stack: Stack, targets: Sequence[Target], conditions: Conditions
) -> Iterator[Probe]:
    """What the launch and the forward rung both run."""
    for backend, module in _KERNELS.items():
        yield Probe("forward", f"kernel-{backend}", module, backends=(backend,))
    for target in targets:
        for model in _tiny_models(target, [None, *stack.promised_on(target)]):
            name = f"{model.kind}-{model.backend or 'default'}-{model.dtype}"
            yield Probe(
                "forward", name, f"{_OF_VLLM}.forward.model:run", expect=model, target=target.name
            )
        serving = Serving(tuple(conditions.entrypoint), uid=ARBITRARY_UID)
        yield Probe("forward", "serving", _SERVING, expect=serving, target=target.name)


def _tiny_models(target: Target, backends: Iterable[str | None]) -> Iterator[TinyModel]:
    """vLLM refuses Gemma-2 in float16, which leaves the older cards float32."""
    dtypes = _dtypes_of(target)
    of_gemma = [dtype for dtype in dtypes if dtype != "float16"] or ["float32"]
    for backend in backends:
        yield from (TinyModel("llama", dtype, backend) for dtype in dtypes)
        yield from (TinyModel("gemma2", dtype, backend) for dtype in of_gemma)


def _own_model_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], conditions: Conditions, rung: Rung
) -> Iterator[Probe]:
    """The forward rung reads a model's weights, where it has any."""
    named_cards = set(map(cards.card_named, stack.target_names))
    for name, model in stack.models.items():
        needs_weights = rung == "forward" and model.may_have_weights
        files = {} if needs_weights else conditions.model_files.get(name, {})
        own = UserModel(
            folder=f"models/{name}" if files else f"{MODELS}/{name}",
            source=lock.source_of(model),
            needs_weights=needs_weights,
            gpus=model.gpus,
            prompt=model.prompt,
            expected=model.expect,
            hint=conditions.models_hint,
        )
        arguments, requests = ServeArguments(tuple(model.args)), stack.requests_of(name)
        serving = serving_with(arguments, conditions.entrypoint, own, requests)
        attached = attached_as(f"{own.folder}/", files)
        if rung == "launch":
            attached |= attached_as(own.folder, conditions.judges.get(name, {}))
        for target in (each for each in targets if name in stack.models_on(each)):
            is_named = cards.card_for(target, stack.target_names) in named_cards
            is_assumed = rung == "launch" and not is_named
            yield Probe(
                rung,
                f"model-{name}",
                _WEIGHTLESS if rung == "launch" else _SERVING,
                expect=replace(serving, memory_is_assumed=is_assumed, uid=ARBITRARY_UID),
                target=target.name,
                gpus=model.gpus,
                attached=attached,
            )


def _forward_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], conditions: Conditions
) -> Iterator[Probe]:
    yield Probe("forward", "hardware", f"{_GENERAL}.cards:real_card")
    own = _own_model_probes(stack, lock, targets, conditions, "forward")
    for probe in (*_built_in_probes(stack, targets, conditions), *own):
        yield replace(probe, needs="hardware")


def _on_virtual_card(probe: Probe) -> Probe:
    name = ON_VIRTUAL_CARD + probe.name
    return replace(probe, rung="launch", name=name, needs="virtual_card", must_launch=True)


def _launch_probes(
    stack: Stack, lock: Lock, targets: Sequence[Target], conditions: Conditions
) -> Iterator[Probe]:
    yield CARD
    version, roles = lock.vllm_version or "0", LAYOUT["roles"]["preloaded"]
    preload = tuple(name_in_version(version, "modules", role) for role in roles)
    for probe in _built_in_probes(stack, targets, conditions):
        is_a_server = isinstance(probe.expect, Serving)  # which is always started afresh
        shared = () if is_a_server else preload
        yield _on_virtual_card(replace(probe, preload=shared, may_overlap=True))
    yield from map(_on_virtual_card, _own_model_probes(stack, lock, targets, conditions, "launch"))

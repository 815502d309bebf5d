"""`op` and `python-api`: whether what vLLM's Python calls and imports is there."""

from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.rules.imports import by_provider, lacking_names
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES, OPS
from smokehouse.engines.vllm.rules.deployment import HOPPER, VllmDeployment
from smokehouse.engines.vllm.rules.wheel import VllmWheel
from smokehouse.errors import first_few

_ONE_COMMIT = "use a vLLM wheel whose Python and binaries come from one build."


def _path(module: str) -> str:
    return module.replace(".", "/")


def _is_registered(wheel: VllmWheel, op: str) -> bool:
    """A linker may store a string as the end of a longer one, though never a whole schema."""
    namespace, _, name = op.partition("::")
    has_schema = any(op in names for names in OPS.values())
    for binary in wheel.binaries:
        words = f"\n{binary.library.words}\n"
        if not (f"{namespace}\n" in words or binary.library.file.startswith(f"{namespace}.")):
            continue
        if f"\n{name}\n" in words:
            return True
        longer = (word for word in words.split() if word.endswith(name))
        if not has_schema and any(f"\n{word}(\n" not in words for word in longer):
            return True
    return False


def _required_ops(deployment: VllmDeployment, wheel: VllmWheel) -> list[str]:
    ops = []
    if "flash-attn" in deployment.backends:
        ops += wheel.ops_of(deployment.flash_attention)[:1]
    for role in LAYOUT["roles"]["core-ops"]:
        ops += wheel.ops_of(role)
    for module in sorted({each.name for each in deployment.loading.needed} & wheel.modules.keys()):
        for name, when in wheel.modules[module].ops.items():
            if when == "load" and name.startswith("_"):  # Other namespaces are Python's or torch's.
                ops.append(name)
    return ops


def _optional_ops(deployment: VllmDeployment, wheel: VllmWheel) -> list[str]:
    ops = wheel.ops_of(deployment.flash_attention)[:1]
    for role in LAYOUT["roles"]["common-ops"]:
        ops += wheel.ops_of(role)
    if deployment.target.capability == HOPPER:  # Without it, vLLM takes the slower version 2.
        ops += wheel.ops_of("flash-attention-3")
    return ops


def op(deployment: VllmDeployment) -> Iterator[Finding]:
    wheel = deployment.wheel
    if not (wheel and deployment.target.is_gpu):
        return
    required = _required_ops(deployment, wheel)
    optional = [name for name in _optional_ops(deployment, wheel) if name not in required]
    for names, is_required in ((required, True), (optional, False)):
        if missing := [name for name in dict.fromkeys(names) if not _is_registered(wheel, name)]:
            caller = _path(wheel.callers[missing[0]])
            spelled = [f"torch.ops.{name.replace('::', '.')}" for name in missing]
            message = f"{caller} calls {first_few(spelled)}, which no binary in {wheel} registers."
            yield Finding("op", error_if(is_required), "vllm", message, _ONE_COMMIT)


def absent_module(deployment: VllmDeployment) -> Iterator[Finding]:
    """What the server imports of its own as it starts, and its wheel lacks."""
    libraries = {name for names in LIBRARIES.values() for name in names}
    reported = set()
    for user, name, provider, _ in deployment.loading.unmet:
        if provider is user.package is deployment.engine and name not in reported:
            reported.add(name)
            message = f"{user} imports {name}, which is not in the wheel of {provider}."
            yield Finding(
                "op" if name in libraries else "python-api", "error", "vllm", message, _ONE_COMMIT
            )


def other_imports(deployment: VllmDeployment) -> Iterator[Finding]:
    """Those that do not stop the server as it loads."""
    if not (wheel := deployment.wheel):
        return
    reported = set(by_provider(deployment.loading.unmet))
    # A backend's module swallows the error, and fails at its first call.
    of_backends = wheel.unmet_in(deployment.backend_modules, even_if_guarded=True)
    for provider, uses in by_provider(of_backends).items():
        if provider in deployment.backend_packages and provider not in reported:
            reported.add(provider)
            yield lacking_names(deployment, provider, uses, is_fatal=True)
    for provider, uses in by_provider(wheel.unmet_imports).items():
        if provider not in reported:
            yield lacking_names(deployment, provider, uses, is_fatal=False)

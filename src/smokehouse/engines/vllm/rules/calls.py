"""`op`, `python-api` and `layout`: whether what vLLM calls and imports is there, and was found."""

from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.rules.imports import by_provider, lacking_names
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES, MODULES, OPS, names_in, roles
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
        if provider is user.package is deployment.server and name not in reported:
            reported.add(name)
            message = f"{user} imports {name}, which is not in the wheel of {provider}."
            rule = "op" if name in libraries else "python-api"
            yield Finding(rule, "error", "vllm", message, _ONE_COMMIT)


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


def layout(deployment: VllmDeployment) -> Iterator[Finding]:
    if not (wheel := deployment.wheel):
        return
    unfound = [
        *_unfound_modules(wheel, deployment.target.is_gpu),
        *_unfound_backends(wheel, deployment),
        *_unfound_kernels(wheel, deployment),
    ]
    if unfound:
        yield Finding(
            "layout",
            "warning",
            "vllm",
            f"In {wheel} the audit cannot find {'; '.join(unfound)}. What it cannot find, it has "
            "not judged.",
            "upgrade Smokehouse, or add this release's names to its engines/vllm/layout.toml. "
            "To rely on the later rungs alone, waive the rule `layout`.",
        )


def _unfound_modules(wheel: VllmWheel, is_gpu: bool) -> Iterator[str]:
    expected = names_in(wheel.releases_reached, "modules")
    for role in roles("required", is_gpu):
        if role in expected and not wheel.modules_of(role):
            yield f"the {role} module ({' or '.join(MODULES[role])})"


def _unfound_backends(wheel: VllmWheel, deployment: VllmDeployment) -> Iterator[str]:
    target = deployment.target
    if deployment.moved_backends:
        for name, modules in deployment.moved_backends.items():
            yield f"the backend {name}, which may now be {min(modules, key=len)}"
    elif not target.is_gpu:
        is_expected = "cpu" in names_in(wheel.releases_reached, "backends")
        if is_expected and not wheel.backend_modules["cpu"]:
            yield "the backend for CPUs"
    elif not deployment.backend:
        yield f"a backend for {target}"
    elif _has_kernels_but_no_backend(wheel) and BACKENDS["flash-attn"].runs_on(target):
        yield "the backend flash-attn, though the wheel has FlashAttention"


def _has_kernels_but_no_backend(wheel: VllmWheel) -> bool:
    return wheel.offered.bundles_flash_attention and not wheel.backend_modules["flash-attn"]


def _unfound_kernels(wheel: VllmWheel, deployment: VllmDeployment) -> Iterator[str]:
    expected = names_in(wheel.releases_reached, "ops")  # none before vLLM used torch's dispatcher
    wanted = list(LAYOUT["roles"]["core-ops"])
    if "flash-attn" in deployment.backends:
        wanted.append(deployment.flash_attention)
    if unfound := [OPS[role][0] for role in wanted if role in expected and not wheel.ops_of(role)]:
        yield f"a call to the ops {', '.join(unfound)}"
    if deployment.target.is_gpu and not wheel.libraries_of("core"):
        yield f"the core library ({' or '.join(LIBRARIES['core'][:2])})"


def registered_lazily(deployment: VllmDeployment) -> Iterator[Finding]:
    """What those modules import is judged with all else that is loaded."""
    imports = deployment.installation.imports
    for plugin, name, class_name in deployment.lazy_classes:
        module = imports.modules.find(name)
        if module and not imports.names.lacks_name(module, class_name, plugin):
            continue
        message = f"{plugin} registers {name}:{class_name}, which is not in its wheel."
        yield Finding("python-api", "error", plugin.name, message, "build the plugin again.")

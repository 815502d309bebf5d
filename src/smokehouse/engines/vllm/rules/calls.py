"""`op` and `python-api`: whether what vLLM's Python calls and imports is there."""

from collections import defaultdict
from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.package import Package
from smokehouse.audit.python_api import UnmetImport, is_installed
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES
from smokehouse.engines.vllm.rules.deployment import HOPPER, VllmDeployment
from smokehouse.engines.vllm.rules.wheel import VllmWheel
from smokehouse.errors import first_few

_ONE_COMMIT = "use a vLLM wheel whose Python and binaries come from one build."


def _path(module: str) -> str:
    return module.replace(".", "/")


def _is_registered(wheel: VllmWheel, op: str) -> bool:
    """The linker may store a name as the end of a longer one, so only its end is compared."""
    namespace, _, name = op.partition("::")
    for binary in wheel.binaries:
        words = binary.library.words + "\n"
        in_namespace = f"{namespace}\n" in words or binary.library.file.startswith(f"{namespace}.")
        if in_namespace and f"{name}\n" in words:
            return True
    return False


def _required_ops(deployment: VllmDeployment, wheel: VllmWheel) -> list[str]:
    ops = []
    if "flash-attn" in deployment.backends:
        ops += wheel.ops_of(deployment.flash_attention)[:1]
    for role in LAYOUT["roles"]["core-ops"]:
        ops += wheel.ops_of(role)
    for module in sorted(deployment.loaded_modules.keys() & wheel.modules.keys()):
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
    """What the server imports as it starts, and no wheel has."""
    if not (wheel := deployment.wheel):
        return
    libraries = {name for names in LIBRARIES.values() for name in names}
    for name, importer in sorted(deployment.loaded_modules.items()):
        parent = name.rpartition(".")[0]
        if parent in wheel.importable and name not in wheel.importable:
            rule = "op" if name in libraries else "python-api"
            message = f"{_path(importer)} imports {name}, which is not in the wheel of {wheel}."
            yield Finding(rule, "error", "vllm", message, _ONE_COMMIT)
        elif not parent and not is_installed(name, deployment.installation):
            yield from _absent_package(deployment, name, importer)


def _absent_package(deployment: VllmDeployment, top: str, importer: str) -> Iterator[Finding]:
    installation = deployment.installation
    if installation.unread:
        return  # It may be one of those, or come with one. The verdict is not clear in any case.
    left_out = {declared.name for _, declared in installation.unmet_requirements}
    left_out -= installation.packages.keys()
    # A module is mostly named like its package: cpuinfo is in py-cpuinfo.
    letters = top.lower().replace("_", "")
    alike = sorted(name for name in left_out if letters in name.replace("-", ""))
    if alike and not installation.is_image:
        return  # pip would build it from its sdist. The requirement rule has warned of it.
    package = alike[0] if alike else top.replace("_", "-").lower()
    fix = f"take {package} out of `omit`." if alike else f"add the package that has {top}."
    message = f"{_path(importer)} imports {top} as the server starts, and no package installs it."
    yield Finding("python-api", "error", package, message, fix)


def _stops_the_server(deployment: VllmDeployment, unmet: UnmetImport) -> bool:
    if unmet.when == "load":
        return unmet.user in deployment.loaded_modules
    # A backend's module swallows the error, and fails at its first call.
    is_in_backend = unmet.user in deployment.backend_modules
    return is_in_backend and unmet.provider in deployment.backend_packages


def python_api(deployment: VllmDeployment) -> Iterator[Finding]:
    if not deployment.wheel:
        return
    fatal: dict[Package, list[UnmetImport]] = defaultdict(list)
    others: dict[Package, list[UnmetImport]] = defaultdict(list)
    for unmet in deployment.wheel.unmet_imports:
        if _stops_the_server(deployment, unmet):
            fatal[unmet.provider].append(unmet)
        elif unmet.when == "load":
            others[unmet.provider].append(unmet)
    for provider, uses in (others | fatal).items():
        names = list(dict.fromkeys(use.name for use in uses))
        users = list(dict.fromkeys(_path(use.user) for use in uses))
        message = f"{provider} lacks {first_few(names)}, imported by {first_few(users, 2)}."
        if provider not in fatal:
            message += " The default path does not load that."
        fix = f"pin a {provider.name} from about the time of this vLLM's release."
        fix = deployment.pin_advice(provider.name) or fix
        yield Finding("python-api", error_if(provider in fatal), provider.name, message, fix)

"""`layout`: whether the audit found what it judges. A part that moved must not pass unjudged."""

from collections.abc import Iterator

from smokehouse.audit.findings import Finding
from smokehouse.engines.vllm.backends import BACKENDS
from smokehouse.engines.vllm.layout import LAYOUT, LIBRARIES, MODULES, OPS, names_in, roles
from smokehouse.engines.vllm.rules.deployment import VllmDeployment
from smokehouse.engines.vllm.rules.wheel import VllmWheel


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

"""`op` and `python-api`: whether what vLLM's Python calls and imports is there."""

from collections import defaultdict
from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if, some
from smokehouse.audit.scene import HOPPER, HOPPER_OP, Scene
from smokehouse.audit.subject import POLICY, Package

_ONE_COMMIT = "use a vLLM wheel whose Python and binaries come from one build."


def _is_registered(scene: Scene, op: str) -> bool:
    """The linker may store a name as the end of a longer one, so only its end is compared."""
    namespace, _, name = op.partition("::")
    return any(
        f"{name}\n" in (words := binary.library.words + "\n")
        and (f"{namespace}\n" in words or binary.library.file.startswith(f"{namespace}."))
        for binary in scene.linkage.of_package["vllm"]
    )


def op(scene: Scene) -> Iterator[Finding]:
    survey, vllm = scene.survey, scene.packages.get("vllm")
    if not (vllm and vllm.facts and scene.target.is_gpu):
        return
    at_load = [
        name
        for module in sorted(scene.loaded_modules & survey.modules.keys())
        for name, when in survey.modules[module].ops.items()
        if when == "load" and name.startswith("_")
    ]
    attention = [scene.flash_attention_op] if scene.flash_attention_op else []
    uses_attention = "flash-attn" in scene.backends
    required = [*attention * uses_attention, *POLICY["core-ops"], *at_load]
    optional = [*attention * (not uses_attention), *POLICY["common-ops"]]
    if scene.target.capability == HOPPER and HOPPER_OP not in attention:
        optional.append(HOPPER_OP)  # vLLM falls back to the slower FlashAttention 2
    for names, is_required in ((required, True), (optional, False)):
        called = [name for name in dict.fromkeys(names) if name in survey.called_ops]
        if missing := [name for name in called if not _is_registered(scene, name)]:
            caller = survey.called_ops[missing[0]].replace(".", "/")
            spelled = [f"torch.ops.{name.replace('::', '.')}" for name in missing]
            message = f"{caller} calls {some(spelled)}, which no binary in {vllm} registers."
            yield Finding("op", error_if(is_required), "vllm", message, _ONE_COMMIT)
    absent = [
        m
        for m in scene.loaded_modules
        if m.startswith("vllm._C") and m not in survey.vllm_importable
    ]
    if absent:
        message = f"{vllm} imports {some(sorted(absent))}, which is not in its wheel."
        yield Finding("op", "error", "vllm", message, _ONE_COMMIT)


def python_api(scene: Scene) -> Iterator[Finding]:
    survey = scene.survey
    of_backends = {name for backend in scene.backends for name in survey.backend_modules[backend]}
    grouped: dict[tuple[Package, bool], list[tuple[str, str]]] = defaultdict(list)
    for provider, user, when, name in survey.unmet_imports:
        # A backend's module swallows the error, and fails at its first call.
        is_required = (when == "load" and user in scene.loaded_modules) or (
            when == "try" and user in of_backends and provider in scene.backend_packages
        )
        if is_required or when == "load":
            grouped[provider, is_required].append((user, name))
    for (provider, is_required), uses in grouped.items():
        if not is_required and (provider, True) in grouped:
            continue
        names = list(dict.fromkeys(name for _, name in uses))
        users = [user.replace(".", "/") for user in dict.fromkeys(user for user, _ in uses)]
        yield Finding(
            "python-api",
            error_if(is_required),
            provider.name,
            f"{provider} lacks {some(names)}, imported by {some(users, 2)}."
            + ("" if is_required else " The default path does not load that."),
            scene.subject.pin_advice(provider.name)
            or f"pin a {provider.name} from about the time of this vLLM's release.",
        )

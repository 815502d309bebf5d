"""`kernel-arch`, `driver` and `ptx-driver`: whether the stack's GPU code runs on the target."""

import re
from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if, some
from smokehouse.audit.linkage import Binary
from smokehouse.audit.scene import Scene
from smokehouse.audit.subject import matches
from smokehouse.facts.model import Units
from smokehouse.hardware import cuda
from smokehouse.hardware.systems import numbers

_BROAD = 3  # architectures. A library that is built for fewer is meant for those alone.


def general_units(binary: Binary) -> Units:
    """The kernels that are built for every GPU that the library is meant for.

    Others, for a few architectures alone, are normal. They would make a library seem to support
    a target on which its everyday kernels cannot load. They may even be the majority, so the
    general ones are told by reaching down to the oldest GPU, and strays by being few.
    """
    groups = binary.library.units
    total = sum(units.number for units in groups)
    broad = [units for units in groups if _breadth(units) >= _BROAD and 10 * units.number >= total]
    if broad:
        return max(broad, key=lambda units: (-units.codes[0].architecture, units.number))
    return max(groups, key=lambda units: _breadth(units) * units.number)


def _breadth(units: Units) -> int:
    return len({code.architecture for code in units.codes})


def reach(units: Units, capability: int) -> int | None:
    """0 if machine code runs on the target, else the oldest PTX version that does, else None."""
    fitting = (
        c
        for c in units.codes
        if cuda.code_runs_on(capability, c.architecture, c.suffix, bool(c.ptx))
    )
    return min((code.ptx for code in fitting), default=None)


def _with_kernels(scene: Scene) -> Iterator[tuple[Binary, bool]]:
    """Each library in play that has kernels, and whether the path launches them."""
    for binary, is_loaded in scene.in_play.items() if scene.target.is_gpu else ():
        if binary.library.units:
            yield binary, is_loaded and _is_launched(scene, binary)


def _is_launched(scene: Scene, binary: Binary) -> bool:
    name = binary.package.name
    if name == "xformers" and scene.subject.vllm:  # Later ones use torch's attention kernels.
        return "efficient_attention_forward_cutlass" in binary.library.words.split("\n")
    if name in ("vllm", "torch"):  # torch also bundles NVIDIA's libraries, each for its own GPUs.
        return name == "vllm" or binary.library.file == "libtorch_cuda.so"
    if binary.package in scene.backend_packages:
        return _breadth(general_units(binary)) > 1 or not _runs_elsewhere(scene, name)
    return not scene.subject.vllm and not _runs_elsewhere(scene, name)


def _runs_elsewhere(scene: Scene, package: str) -> bool:
    others = (binary for binary in scene.main_binaries[package] if binary.library.units)
    return any(reach(general_units(b), scene.target.capability) is not None for b in others)


def kernel_arch(scene: Scene) -> Iterator[Finding]:
    reported = set()
    for binary, is_launched in _with_kernels(scene):
        general, name = general_units(binary), binary.package.name
        is_of_note = name in scene.subject.named and _breadth(general) >= _BROAD
        if reach(general, scene.target.capability) is not None or name in reported:
            continue
        if (
            is_launched
            or (is_of_note and name not in ("vllm", "torch"))
            or matches("common-library", binary.library.path)
        ):
            reported.add(name)
            built = dict.fromkeys(
                f"sm{c.architecture}{c.suffix}{' PTX' * bool(c.ptx)}" for c in general.codes
            )
            direction = (
                "an earlier"
                if scene.target.capability < general.codes[0].architecture
                else "a later"
            )
            yield Finding(
                "kernel-arch",
                error_if(is_launched),
                name,
                f"{binary} has no code that runs on {scene.target}. "
                f"Its general kernels are built for {', '.join(built)}.",
                f"pin {direction} {name}, or a build of it for {scene.target}; or drop the target.",
            )


def _runtime_needs(scene: Scene) -> list[tuple[str, str, str]]:
    """Each floor under the driver: the version, the package to blame, and the reason."""
    needs = []
    for binary in scene.required:
        for need in (binary.library.soname, *binary.library.needed):
            if found := re.match(r"libcudart(?:-\w+)?\.so\.(\d+)", need):
                reason = f"{binary} is built for CUDA {found[1]}, which"
                needs.append((cuda.driver_for_runtime(int(found[1])), binary.package.name, reason))
    for package in scene.packages.values():
        built_for = re.search(r"\+cu(\d\d)\d", package.version)
        if built_for and not package.facts and package.name in scene.used_packages:
            reason = f"{package} is built for CUDA {built_for[1]}, which"
            needs.append((cuda.driver_for_runtime(int(built_for[1])), package.name, reason))
    if floor := cuda.driver_for_capability(scene.target.capability):
        needs.append((floor, "driver", str(scene.target)))
    return needs if scene.target.is_gpu else []


def oldest_driver(scene: Scene) -> str | None:
    """For the default path and the promised backends. Optional kernels may need a later one."""
    floors = [version for version, _, _ in _runtime_needs(scene)]
    for binary, is_launched in _with_kernels(scene):
        if is_launched and (isa := reach(general_units(binary), scene.target.capability)):
            floors.append(cuda.driver_for_ptx(isa))
    return max(floors, key=numbers, default=None)


def driver(scene: Scene) -> Iterator[Finding]:
    if scene.driver and (needs := _runtime_needs(scene)):
        version, package, reason = max(needs, key=lambda need: numbers(need[0]))
        if cuda.is_older(scene.driver, version):
            yield Finding(
                "driver",
                "error",
                package,
                f"{reason} needs driver {version} or later. The driver is {scene.driver}.",
                "upgrade the driver, or let `smokehouse suggest` find a stack that fits it.",
            )


def ptx_driver(scene: Scene) -> Iterator[Finding]:
    capability = scene.target.capability
    stuck: dict[tuple[str, bool], list[tuple[Binary, int, int]]] = {}
    for binary, is_launched in _with_kernels(scene) if scene.driver else ():
        too_new = {
            units: isa
            for units in binary.library.units
            if (isa := reach(units, capability))
            and cuda.is_older(scene.driver or "", cuda.driver_for_ptx(isa))
        }
        if too_new and (is_launched or binary.package.name in (*scene.subject.named, "vllm")):
            key = binary.package.name, is_launched and general_units(binary) in too_new
            count = sum(units.number for units in too_new)
            stuck.setdefault(key, []).append((binary, count, max(too_new.values())))
    for (name, is_fatal), found in stuck.items():
        isa = max(isa for _, _, isa in found)
        parts = [
            f"{count} of {sum(units.number for units in b.library.units)} in {b.library.path}"
            for b, count, _ in found
        ]
        yield Finding(
            "ptx-driver",
            error_if(is_fatal),
            name,
            f"Kernel files of {scene.packages[name]} reach this GPU only as PTX {isa / 10}, which "
            f"driver {scene.driver} cannot compile: {some(parts, 6)}."
            + ("" if is_fatal else " The default path does without them."),
            f"upgrade the driver to {cuda.driver_for_ptx(isa)} or later"
            + ("." if is_fatal else ", if you serve quantised, MoE or vision models."),
        )

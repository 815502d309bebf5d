"""`symbol`, `library`, `glibc` and `file-clash`: whether the stack's libraries load."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pycxxfilt

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Finding, Guess, error_if
from smokehouse.audit.linkage import Binary
from smokehouse.audit.package import POLICY, Package, matches
from smokehouse.errors import first_few
from smokehouse.hardware.systems import apt_package_with, numbers, usual_glibcxx


class _Faulty(NamedTuple):
    binary: Binary
    is_required: bool
    faults: list[str]
    remark: str  # on the package's other faulty libraries, and on whether this one matters


def _first_of_each_package(
    deployment: Deployment, faults_of: Callable[[Binary], list[str]]
) -> Iterator[_Faulty]:
    """A package gives one finding. Its required libraries come first."""
    by_package: dict[Package, list[Binary]] = defaultdict(list)
    for binary in deployment.loadable:
        if faults_of(binary):
            by_package[binary.package].append(binary)
    for first, *others in by_package.values():
        is_required, remark = deployment.loadable[first], ""
        if others:
            remark += f" Also affected: {first_few([other.library.file for other in others])}."
        if not is_required:
            remark += " The default path does without it."
        yield _Faulty(first, is_required, faults_of(first), remark)


def demangled(symbol: str) -> str:
    try:
        return pycxxfilt.demangle(symbol) or symbol
    except ValueError:
        return symbol


def symbol(deployment: Deployment) -> Iterator[Finding]:
    linkage = deployment.linkage
    faulty = _first_of_each_package(deployment, linkage.missing_symbols)
    for binary, is_required, missing, remark in faulty:
        package, example = binary.package, min(missing, key=len)
        owner = linkage.owner(example, binary) or package
        count = "a symbol" if len(missing) == 1 else f"{len(missing)} symbols"
        if (readable := demangled(example)) != example:
            example = f"{readable} ({example})"
        message = f"{binary} needs {count} that {owner} lacks, such as {example}."
        if owner.name == "torch":
            if _is_other_abi(missing, linkage.of_package["torch"]):
                message += " It was built for the other C++ ABI (_GLIBCXX_USE_CXX11_ABI)."
            if built_for := package.build_info("built-for-torch"):
                message += f" It was built for torch {built_for}."
        fix = _fix_for_symbol(deployment, package, owner)
        yield Finding.guessing("symbol", error_if(is_required), package.name, message + remark, fix)


def _fix_for_symbol(deployment: Deployment, package: Package, owner: Package) -> Guess | str:
    if advice := deployment.pin_advice(package.name) or deployment.pin_advice(owner.name):
        return advice
    for declarer, declared in deployment.installation.unmet_requirements:
        if declarer is package and declared.name == owner.name:
            return Guess(f"{owner.name}{declared.specifier}", f", which {package} declares")
    return f"try releases of {package.name} and {owner.name} that were built together."


def _is_other_abi(missing: list[str], of_torch: list[Binary]) -> bool:
    """The two ABIs mangle std::string differently."""
    c10 = [binary for binary in of_torch if binary.library.file == "libc10.so"]
    torch_is_new = any("__cxx11" in binary.library.exports for binary in c10)
    marks = r"RKSs|ESs" if torch_is_new else r"__cxx11|B5cxx11"
    return bool(c10) and any(re.search(marks, name) for name in missing)


def defective_library(deployment: Deployment) -> Iterator[Finding]:
    def defects(binary: Binary) -> list[str]:
        return [binary.library.defect] if binary.library.defect else []

    for binary, is_required, (defect,), remark in _first_of_each_package(deployment, defects):
        name = binary.package.name
        fix = f"try a whole build of {name} for this processor."
        yield Finding("library", error_if(is_required), name, f"{binary} {defect}.{remark}", fix)


def unfound_library(deployment: Deployment) -> Iterator[Finding]:
    for name in sorted(deployment.used_packages & POLICY["main-libraries"].keys()):
        if name in deployment.linkage.of_package and not deployment.known_main_binaries(name):
            yield Finding(
                "layout",
                "warning",
                name,
                f"The audit cannot find the main library of {deployment.packages[name]}, so it "
                "cannot tell whether the wheel is whole.",
                f"try a full build of {name}. If this one is sound, waive the rule `layout`.",
            )


def _unmet_needs(deployment: Deployment, binary: Binary) -> list[str]:
    """The stack's own libraries first. A wheel that was not read may have those."""
    installation = deployment.installation
    missing = deployment.linkage.missing_libraries(binary)
    of_stack = [need for need in missing if matches("stack-library", need)]
    of_system = [need for need in missing if need not in of_stack]
    may_be_unread = any(re.match("torch$|nvidia-", name) for name in installation.unread)
    if may_be_unread and not installation.system.is_complete:
        return of_system
    return of_stack + of_system


def library(deployment: Deployment) -> Iterator[Finding]:
    system = deployment.installation.system
    faulty = _first_of_each_package(deployment, partial(_unmet_needs, deployment))
    for binary, is_required, missing, remark in faulty:
        need, name = missing[0], binary.package.name
        stem = need.partition(".so")[0] + ".so"
        files = {each.library.file for each in deployment.required}
        other_versions = sorted(file for file in files if file.startswith(stem) and file != need)
        message = f"{binary} needs {first_few(missing)}, which no wheel gives"
        message += " and the base lacks." if system.is_complete else "."
        if other_versions:
            message += f" The stack has {first_few(other_versions)}."
        # A toolkit on an unknown system could give a CUDA library, but hardly one of another CUDA.
        is_of_torch = "torch" in need or "c10" in need
        no_system_has_it = matches("stack-library", need) and (other_versions or is_of_torch)
        # A package that was asked for by name must load with what the pins install.
        is_of_the_pins = matches("stack-library", need) and name in deployment.installation.meant
        is_certain = system.is_complete or no_system_has_it or is_of_the_pins
        severity = error_if(is_required and is_certain)
        fix = _fix_for_library(deployment, name, need)
        yield Finding.guessing("library", severity, name, message + remark, fix)


def opened_library(deployment: Deployment) -> Iterator[Finding]:
    """One that Python opens by name, as in `ctypes.CDLL("libcudnn.so.8")`."""
    installation = deployment.installation
    for module, opening in deployment.loading.openings:
        need, package = opening.name or "", module.package
        if not re.fullmatch(r"lib[^/]+\.so[.\d]*", need) or deployment.linkage.is_given(need):
            continue
        is_certain = installation.system.is_complete and not installation.unread
        message = f"{module} ({package}) opens {need} as it loads, which no wheel gives"
        message += " and the base lacks." if is_certain else "."
        fix = _fix_for_library(deployment, package.name, need)
        yield Finding.guessing("library", error_if(is_certain), package.name, message, fix)


def _fix_for_library(deployment: Deployment, package: str, need: str) -> Guess | str:
    if matches("stack-library", need):
        torch = deployment.packages.get("torch", "this stack's CUDA")
        advice = deployment.pin_advice(package) or deployment.pin_advice("torch")
        return advice or f"try a build of {package} for {torch}, or add the wheel that has {need}."
    if apt := apt_package_with(need):
        return f"install {apt}: `apt: [{apt}]`."
    return f"add the Debian package that has {need} to `apt`."


def glibc(deployment: Deployment) -> Iterator[Finding]:
    system = deployment.installation.system
    if not system.glibc:
        return
    yield from _too_new(deployment, "GLIBC", system.glibc, is_certain=True)
    if glibcxx := system.glibcxx or usual_glibcxx(system.glibc):
        yield from _too_new(deployment, "GLIBCXX", glibcxx, is_certain=bool(system.glibcxx))


def _too_new(deployment: Deployment, family: str, have: str, is_certain: bool) -> Iterator[Finding]:
    def needs(binary: Binary) -> list[str]:
        need = binary.newest_versions.get(family)
        return [need] if need and numbers(need) > numbers(have) else []

    verb = "has" if is_certain else "probably has"
    for binary, is_required, (need,), remark in _first_of_each_package(deployment, needs):
        message = f"{binary} needs {need}, and the system {verb} {have}.{remark}"
        fix = f"use a newer system, or another release of {binary.package.name}."
        severity = error_if(is_required and is_certain)
        yield Finding("glibc", severity, binary.package.name, message, fix)


def file_clash(deployment: Deployment) -> Iterator[Finding]:
    required = {binary.library.path for binary in deployment.required}
    for (first, second), paths in deployment.installation.clashes.items():
        breaking = [path for path in paths if path in required]
        yield Finding(
            "file-clash",
            error_if(breaking),
            second.name,
            f"{first} and {second} write different bytes to {first_few(breaking or paths, 2)}. "
            "Whichever is installed last wins.",
            f"keep one of the two: remove its pin, or write `omit: {{{second.name}: why}}`.",
        )

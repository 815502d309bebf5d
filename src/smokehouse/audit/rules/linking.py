"""`symbol`, `library`, `glibc` and `file-clash`: whether the stack's libraries load."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import pycxxfilt

from smokehouse.audit.findings import Finding, error_if, some
from smokehouse.audit.linkage import Binary
from smokehouse.audit.scene import Scene
from smokehouse.audit.subject import Package, matches
from smokehouse.hardware.systems import apt_package_with, numbers, usual_glibcxx


def _one_a_package(
    scene: Scene, faults_of: Callable[[Binary], list[str]]
) -> Iterator[tuple[Binary, bool, list[str], str]]:
    """A package's first faulty library, required ones first; and a remark on its others."""
    faulty: dict[Package, list[Binary]] = defaultdict(list)
    for binary in scene.in_play:
        if faults_of(binary):
            faulty[binary.package].append(binary)
    for first, *others in faulty.values():
        remark = f" Also affected: {some([b.library.file for b in others])}." if others else ""
        if not scene.in_play[first]:
            remark += " The default path does not load it."
        yield first, scene.in_play[first], faults_of(first), remark


def demangled(symbol: str) -> str:
    try:
        return pycxxfilt.demangle(symbol) or symbol
    except ValueError:
        return symbol


def symbol(scene: Scene) -> Iterator[Finding]:
    subject, linkage = scene.subject, scene.linkage
    for binary, is_required, missing, remark in _one_a_package(scene, linkage.missing_symbols):
        package, example = binary.package, min(missing, key=len)
        owner = linkage.owner(example, binary) or package
        count = "a symbol" if len(missing) == 1 else f"{len(missing)} symbols"
        message = f"{binary} needs {count} that {owner} lacks, such as {demangled(example)}"
        message += f" ({example})." if demangled(example) != example else "."
        declared = next((r for r in package.requires if r.name == owner.name and r.specifier), None)
        if owner.name == "torch" and _is_other_abi(missing, scene):
            message += " It was built for the other C++ ABI (_GLIBCXX_USE_CXX11_ABI)."
        if built_for := package.stamp("built-for-torch") if owner.name == "torch" else None:
            message += f" It was built for torch {built_for}."
        fix = subject.pin_advice(package.name) or subject.pin_advice(owner.name)
        if not fix and declared and not declared.specifier.contains(owner.version, True):
            fix = f"pin {owner.name}{declared.specifier}, or a {package.name} built for {owner}."
        fix = fix or f"pin releases of {package.name} and {owner.name} that were built together."
        yield Finding("symbol", error_if(is_required), package.name, message + remark, fix)


def _is_other_abi(missing: list[str], scene: Scene) -> bool:
    c10 = [b for b in scene.linkage.of_package["torch"] if b.library.file == "libc10.so"]
    torch_is_new = any("__cxx11" in binary.library.exports for binary in c10)
    marks = r"RKSs|ESs" if torch_is_new else r"__cxx11|B5cxx11"
    return bool(c10) and any(re.search(marks, name) for name in missing)


def library(scene: Scene) -> Iterator[Finding]:
    subject = scene.subject
    is_whole = not any(re.match("torch$|nvidia-", name) for name in subject.unread)

    def missing_from(binary: Binary) -> list[str]:
        missing = scene.linkage.missing_libraries(binary)
        of_stack = [need for need in missing if matches("stack-library", need)]
        if subject.system.is_complete or (of_stack and is_whole):
            return of_stack + [need for need in missing if need not in of_stack]
        return [need for need in missing if need not in of_stack]

    for binary, is_required, missing, remark in _one_a_package(scene, missing_from):
        need, name = missing[0], binary.package.name
        is_of_stack = matches("stack-library", need)
        stem = need.partition(".so")[0] + ".so"
        others = {b.library.file for b in scene.required if b.library.file.startswith(stem)}
        message = f"{binary} needs {some(missing)}, which no wheel gives"
        message += " and the base lacks." if subject.system.is_complete else "."
        message += f" The stack has {some(sorted(others))}." if others else ""
        if is_of_stack:
            torch = subject.packages.get("torch", "this stack's CUDA")
            fix = subject.pin_advice(name) or subject.pin_advice("torch")
            fix = fix or f"pin a build of {name} for {torch}, or add the wheel that has {need}."
        elif apt := apt_package_with(need):
            fix = f"install {apt}: `apt: [{apt}]`."
        else:
            fix = f"add the Debian package that has {need} to `apt`."
        # A toolkit on an unknown system could give a CUDA library, but hardly one of another CUDA.
        is_certain = subject.system.is_complete or (
            is_of_stack and (bool(others) or "torch" in need or "c10" in need)
        )
        yield Finding("library", error_if(is_required and is_certain), name, message + remark, fix)


def glibc(scene: Scene) -> Iterator[Finding]:
    system = scene.subject.system
    guessed = usual_glibcxx(system.glibc) if system.glibc and not system.glibcxx else None
    for family, have, is_certain in (
        ("GLIBC", system.glibc, True),
        ("GLIBCXX", system.glibcxx or guessed, not guessed),
    ):

        def too_new(binary: Binary, family: str = family, have: str | None = have) -> list[str]:
            need = binary.newest_versions.get(family)
            return [need] if need and have and numbers(need) > numbers(have) else []

        for binary, is_required, needs, remark in _one_a_package(scene, too_new):
            yield Finding(
                "glibc",
                error_if(is_required and is_certain),
                binary.package.name,
                f"{binary} needs {needs[0]}, and the system "
                f"{'has' if is_certain else 'probably has'} {have}.{remark}",
                f"use a newer system, or another release of {binary.package.name}.",
            )


def file_clash(scene: Scene) -> Iterator[Finding]:
    required = {binary.library.path for binary in scene.required}
    for (first, second), paths in scene.survey.clashes.items():
        breaking = [path for path in paths if path in required]
        yield Finding(
            "file-clash",
            error_if(breaking),
            second.name,
            f"{first} and {second} write different bytes to {some(breaking or paths, 2)}. "
            "Whichever is installed last wins.",
            f"keep one of the two: remove its pin, or write `omit: {{{second.name}: why}}`.",
        )

"""`base`: whether an image can be built on its base, and whether the audit knows that base."""

from collections.abc import Iterator

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Finding, error_if
from smokehouse.hardware.systems import Base, numbers, release_of, why_unbuildable
from smokehouse.matrix.stack import Stack

_FIRST_GLIBC_WITH_CPUID = "2.33"  # The preflight asks it what the CPU can do.


def base(deployment: Deployment) -> Iterator[Finding]:
    installation = deployment.installation
    if not installation.is_image or installation.system.compilers is not None:  # It was looked at.
        return
    stack = installation.stack
    name = stack.base.partition("@")[0]
    severity = error_if(not stack.template)  # A template may replace the system stage.
    if installation.system.base:
        for fault, fix in _faults(installation.system.base, stack):
            yield Finding("base", severity, "base", f"The base {name} {fault}.", fix)
        return
    fix = "lock again with its registry in reach, so that it is read"
    if reason := why_unbuildable(stack.base, stack.python):
        message = f"The base {name} was not read, and by its name it {reason}."
        yield Finding("base", severity, "base", message, f"{fix}.")
    elif not release_of(stack.base):
        yield Finding(
            "base",
            "warning",
            "base",
            f"The base {name} was not read, and its name gives no Debian release that the audit "
            "knows. So the wheels were not compared with its glibc.",
            f"{fix}; or waive the rule `base` for the package `base`, and rely on the import rung.",
        )


def _faults(base: Base, stack: Stack) -> Iterator[tuple[str, str]]:
    if "sh" not in base.programs:
        yield "has no shell, which the build needs", "name a base that has sh and coreutils."
    if not stack.is_gpu and numbers(base.glibc) < numbers(_FIRST_GLIBC_WITH_CPUID):
        fix = f"name a base with glibc {_FIRST_GLIBC_WITH_CPUID} or later."
        yield f"has glibc {base.glibc}, which cannot tell the preflight of the CPU", fix
    if base.takes_apt:
        return
    cannot = f"Nothing can be installed reproducibly on this {base.distribution} {base.release}"
    needs = ["g++"] if stack.is_gpu else ["g++", "libnuma.so.1"]
    if lacking := [need for need in needs if need not in (*base.programs, *base.libraries)]:
        command = base.command_to_install(lacking)
        fix = "let the base bring it" + (f": `{command}`." if command else ".")
        yield f"lacks {' and '.join(lacking)}, which vLLM needs at run time. {cannot}", fix
    if stack.apt:
        fix = "let the base bring them, and remove `apt` from the stack."
        yield f"cannot be given {', '.join(stack.apt)}. {cannot}", fix

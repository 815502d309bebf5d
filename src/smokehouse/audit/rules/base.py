"""`base`: whether an image can be built on its base, and whether the audit knows that base."""

from collections.abc import Iterator

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import Finding, error_if
from smokehouse.hardware.systems import release_of, why_unbuildable


def base(deployment: Deployment) -> Iterator[Finding]:
    installation = deployment.installation
    if not installation.is_image or installation.system.compilers is not None:  # It was looked at.
        return
    stack = installation.stack
    name = stack.base.partition("@")[0]
    fix = f"name a base such as python:{stack.python}-slim-trixie"
    if reason := why_unbuildable(stack.base, stack.python):
        severity = error_if(not stack.template)  # A template may replace the system stage.
        yield Finding("base", severity, "base", f"The base {name} {reason}.", f"{fix}.")
    elif not release_of(stack.base):
        yield Finding(
            "base",
            "warning",
            "base",
            f"The name {name} gives no Debian release that the audit knows, so the wheels were "
            "not compared with the base's glibc.",
            f"{fix}, or waive the rule `base` for the package `base` and rely on the import rung.",
        )

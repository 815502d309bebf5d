"""`python-api`: whether each package has what the others import from it as they load."""

import ast
import subprocess
import symtable
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from smokehouse.audit.deployment import Deployment
from smokehouse.audit.findings import UNREAD, Finding, Guess, error_if
from smokehouse.audit.package import Package
from smokehouse.audit.python.loading import Unmet
from smokehouse.audit.python.modules import Module
from smokehouse.errors import first_few
from smokehouse.hardware.systems import numbers
from smokehouse.pythons import find_python


class Unparsed(NamedTuple):
    text: str
    is_certain: bool


@lru_cache(maxsize=4096)  # The two sides of an upgrade have most files in common.
def _refusal_of_our_parser(text: str, path: str, wanted: tuple[int, ...]) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            if wanted < sys.version_info[:2]:
                ast.parse(text, feature_version=wanted[1])
            else:
                symtable.symtable(text, path, "exec")  # which is several times faster
    except (SyntaxError, ValueError) as error:
        return str(error)
    except (RecursionError, MemoryError):  # These are the parser's limits, and differ by version.
        pass
    return None


@lru_cache(maxsize=2**13)  # Every target asks again.
def syntax_error(module: Module, python: str) -> Unparsed | None:
    text, wanted = module.package.text_of(module.path).removeprefix("\ufeff"), numbers(python)
    if not (refusal := _refusal_of_our_parser(text, module.path, wanted)):
        return None
    if wanted <= sys.version_info[:2]:
        return Unparsed(refusal, True)
    if not (program := find_python(python)):
        return Unparsed(refusal, False)
    command = [program, "-I", "-c", "import ast, sys; ast.parse(sys.stdin.buffer.read())"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    return Unparsed(refusal, True) if done.returncode else None


def by_provider(unmet: Iterable[Unmet]) -> dict[Package, list[Unmet]]:
    """Those between two packages."""
    grouped = defaultdict(list)
    for each in unmet:
        if each.provider and each.provider is not each.user.package:
            grouped[each.provider].append(each)
    return grouped


def lacking_names(
    deployment: Deployment, provider: Package, uses: list[Unmet], is_fatal: bool
) -> Finding:
    names = list(dict.fromkeys(use.name for use in uses))
    users = list(dict.fromkeys(str(use.user) for use in uses))
    user = uses[0].user
    message = f"{provider} lacks {first_few(names)}, imported by {first_few(users, 2)}"
    message += "." if user.package is deployment.server else f" ({user.package})."
    message += _way_to(deployment, uses[0]) if is_fatal else " The default path does not load that."
    reason = f" as it was when {user.package} came out"
    fix = deployment.pin_advice(provider.name) or deployment.pin_advice(user.package.name)
    fix = fix or Guess(provider.name, reason, since=user.package.name)
    return Finding.guessing("python-api", error_if(is_fatal), provider.name, message, fix)


def _way_to(deployment: Deployment, unmet: Unmet) -> str:
    way = deployment.loading.way_to(unmet.user)[:-1]
    return f" That is loaded through {' and '.join(map(str, way))}." if way else ""


def names(deployment: Deployment) -> Iterator[Finding]:
    for provider, uses in by_provider(deployment.loading.unmet).items():
        yield lacking_names(deployment, provider, uses, is_fatal=True)


def own_modules(deployment: Deployment) -> Iterator[Finding]:
    """The server's own rules word this for its wheel."""
    for user, name, provider, _ in deployment.loading.unmet:
        if provider is user.package and provider is not deployment.server:
            message = f"{user} imports {name}, which is not in the wheel of {provider}."
            fix = f"try another build of {provider.name}."
            yield Finding("python-api", "error", provider.name, message, fix)


def syntax(deployment: Deployment) -> Iterator[Finding]:
    """Of the named packages and the plugins. Parsing all that is loaded would take too long."""
    installation = deployment.installation
    python = installation.stack.python
    for module in deployment.loading.needed:
        package, name = module.package, module.package.name
        is_wanted = name in installation.named or (package.facts and package.facts.plugins)
        if not (is_wanted and (error := syntax_error(module, python))):
            continue
        message = f"{module.path} ({package}) does not parse on Python {python}: {error.text}."
        if error.is_certain:
            yield Finding("python-api", "error", name, message, f"try another build of {name}.")
        else:
            message = f"{module.path} ({package}) may be for Python {python}, and was not parsed."
            yield Finding(UNREAD, "warning", name, message, f"put python{python} on PATH.")
        return


def absent_packages(deployment: Deployment) -> Iterator[Finding]:
    installation = deployment.installation
    left_out = {declared.name for _, declared in installation.unmet_requirements}
    left_out -= installation.packages.keys()
    first_uses: dict[str, Unmet] = {}
    for each in deployment.loading.unmet:
        if not each.provider:
            first_uses.setdefault(each.name, each)
    for top, unmet in first_uses.items():
        # A module is mostly named like its package: cpuinfo is in py-cpuinfo.
        letters = top.lower().replace("_", "")
        alike = sorted(name for name in left_out if letters in name.replace("-", ""))
        if alike and installation.may_build_sdists:
            continue  # The requirement rule has warned of it.
        package = alike[0] if alike else top.replace("_", "-").lower()
        fix = f"add the package that has {top}."
        if alike and installation.is_image:
            fix = f"take {package} out of `omit`."
        message = f"{unmet.user} imports {top} as it loads, and no package installs it."
        # A report may list only some of what is installed.
        is_certain = unmet.user.package is deployment.server or not installation.may_have_more
        message += _way_to(deployment, unmet)
        yield Finding("python-api", error_if(is_certain), package, message, fix)

"""`flag` and `variable`: whether this vLLM knows the server's arguments and its variables."""

import ast
import re
from collections.abc import Iterator

from smokehouse.audit.findings import Finding, error_if
from smokehouse.audit.package import Package
from smokehouse.engines.vllm.backends import BACKEND_VARIABLE
from smokehouse.engines.vllm.layout import LAYOUT
from smokehouse.engines.vllm.rules.deployment import VllmDeployment
from smokehouse.engines.vllm.rules.options import Options
from smokehouse.engines.vllm.rules.wheel import VllmWheel
from smokehouse.engines.vllm.serve_arguments import ServeArguments
from smokehouse.errors import nearest
from smokehouse.portable.flags import is_flag


def _has_text(package: Package, pattern: str) -> bool:
    return any(re.search(pattern, package.text_of(path)) for path in package.python)


def _plugins(deployment: VllmDeployment) -> list[Package]:
    return [each for each in deployment.packages.values() if each.facts and each.facts.plugins]


def _comes_from_a_plugin(deployment: VllmDeployment, word: str) -> bool:
    return any(_has_text(each, rf"[\"']{re.escape(word)}[\"']") for each in _plugins(deployment))


def flag(deployment: VllmDeployment) -> Iterator[Finding]:
    stack, wheel = deployment.installation.stack, deployment.wheel
    for name in stack.models_on(deployment.target):
        arguments = ServeArguments(tuple(stack.models[name].args))
        if not (wheel and arguments.words):
            continue
        user = f"the model {name}" if name else "the server"
        if not wheel.options.are_found:
            message = f"The flags of {wheel} cannot be found, so those of {user} are not judged."
            yield Finding("flag", "warning", "vllm", message, "a run tries them.")
            continue
        for word in filter(is_flag, arguments.words):
            written = re.split(r"[=.]", word)[0]
            if not wheel.options.takes(written) and not _comes_from_a_plugin(deployment, written):
                near = nearest(written.replace("_", "-"), wheel.options.flags)
                fix = f"did you mean `{near}`? If not, remove it." if near else "remove it."
                message = f"{wheel} has no flag {written}, which {user} is given."
                yield Finding("flag", "error", "vllm", message, fix)
        yield from _parsers(deployment, wheel.options, arguments, user)


def _parsers(
    deployment: VllmDeployment, options: Options, arguments: ServeArguments, user: str
) -> Iterator[Finding]:
    for option, facts in LAYOUT["flags"]["parsers"].items():
        wanted = arguments.get(option)
        if not wanted or arguments.get(facts["plugin"]) is not None:
            continue
        known = options.parsers_in(facts["folder"])
        if known and wanted not in known and not _comes_from_a_plugin(deployment, wanted):
            is_used = "only-with" not in facts or arguments.get(facts["only-with"]) is not None
            message = f"{deployment.wheel} has no {option} `{wanted}`, which {user} is given."
            near = nearest(wanted, known)
            fix = f"did you mean `{near}`?" if near else f"name one of {', '.join(sorted(known))}."
            yield Finding("flag", error_if(is_used), "vllm", message, fix)


def _refused_variables(source: str) -> dict[str, str]:
    """Each with vLLM's own advice."""
    found = re.search(rf"(?ms)^{LAYOUT['variables']['refused']}\b[^=]*= (\{{.*?^\}})", source)
    try:
        return dict(ast.literal_eval(found[1])) if found else {}
    except (ValueError, SyntaxError):
        return {}


def variable(deployment: VllmDeployment) -> Iterator[Finding]:
    installation, wheel = deployment.installation, deployment.wheel
    names = [name for name in installation.stack.env if name.startswith("VLLM_")]
    if not (wheel and names):
        return
    source = wheel.settings_source
    refused, listed = _refused_variables(source), re.findall(r"[\"'](VLLM_\w+)[\"']", source)
    for name in names:
        if name in refused:
            message = f"{wheel} refuses to start with {name}."
            yield Finding("variable", "error", "vllm", message, f"remove it. {refused[name]}")
        elif name not in listed and not _is_read_elsewhere(deployment, wheel, name):
            near = nearest(name, set(listed) - refused.keys(), cutoff=0.9)
            fix = f"did you mean `{near}`?" if near else "remove it."
            message = f"Nothing in {wheel} or its plugins reads {name}."
            yield Finding("variable", "warning", "vllm", message, fix)


def _is_read_elsewhere(deployment: VllmDeployment, wheel: VllmWheel, name: str) -> bool:
    if name == BACKEND_VARIABLE and deployment.installation.is_image:
        return True  # Our entrypoint turns it into the flag.
    if any(name in library.words.split() for library in wheel.package.libraries):
        return True
    return _comes_from_a_plugin(deployment, name) or name in wheel.variables_read

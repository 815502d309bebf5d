"""The Dockerfile, from our template or the user's."""

import functools
import re
import shlex
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from smokehouse.engines.vllm.start import ENTRYPOINT_SCRIPTS
from smokehouse.errors import BadInput, suggest
from smokehouse.files import PACKAGE
from smokehouse.image import contents
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.expand import DEFAULT_BASE
from smokehouse.matrix.stack import Stack
from smokehouse.wheels.wheel import Wheel

TEMPLATES = PACKAGE / "templates"
OUR_TEMPLATE = "smokehouse/Dockerfile.j2"
BLOCKS = ("system", "image")
INSTALL = f"{contents.PREFIX}/bin/python -E -s -B /mnt/installer/install_wheels.py /mnt/wheels"
_OF_APT = "/etc/ssl/certs/ca-certificates.crt"


def quoted(text: object) -> str:
    """Text that an ENV or a LABEL takes as it is."""
    return '"' + re.sub(r'([\\"$])', r"\\\1", str(text)) + '"'


def _environment(template: Path | None) -> jinja2.Environment:
    loaders: list[jinja2.BaseLoader] = [
        jinja2.PrefixLoader({"smokehouse": jinja2.FileSystemLoader(TEMPLATES)})
    ]
    if template:
        loaders.append(jinja2.FileSystemLoader(template.parent, encoding="utf-8-sig"))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": quoted, "shell": shlex.quote}
    return environment


def _snapshot(lock: Lock) -> str:
    return f"{lock.apt_snapshot:%Y%m%dT000000Z}"


def _has_local(stack: Stack, wheels: Sequence[Wheel]) -> bool:
    for wheel in wheels:
        pin = stack.pin(wheel.name)
        if wheel.built_from or (pin and pin.path and pin.file == wheel.file):
            return True
    return False


@functools.cache
def _our_template(name: str) -> jinja2.Template:
    """Compiling one takes many times longer than rendering it, and every stack renders it."""
    return _environment(None).get_template(name)


def _for_steps(lock: Lock) -> dict[str, object]:
    return {"lock": lock, "python": contents.interpreter(lock), "snapshot": _snapshot(lock)}


def render_stage(name: str, lock: Lock, **values: object) -> str:
    return _our_template(f"smokehouse/{name}.j2").render(**_for_steps(lock), **values)


def _downloader(lock: Lock) -> str:
    base = lock.system
    if not base or (lock.python in base.pythons and "pip" in base.programs):
        return "${BASE}"
    return DEFAULT_BASE.format(python=lock.python)


def _certificates(lock: Lock) -> str | None:
    return _OF_APT if lock.takes_apt or not lock.system else lock.system.certificates


def render_dockerfile(stack: Stack, lock: Lock) -> str:
    try:
        if stack.template:
            template = _environment(stack.template).get_template(stack.template.name)
        else:
            template = _our_template(OUR_TEMPLATE)
        text = template.render(
            stack=stack,
            **_for_steps(lock),
            downloader=_downloader(lock),
            certificates=_certificates(lock),
            added=contents.ADDED,
            entrypoint_scripts=list(ENTRYPOINT_SCRIPTS),
            bake_hooks=contents.bake_hooks(stack, lock),
            vllm=lock.vllm_version,
            prefix=contents.PREFIX,
            apt=contents.apt_packages(stack),
            toolkit=contents.toolkit(lock),
            layers=contents.steps(lock),
            source_stage=render_stage("source", lock, source=lock.source) if lock.source else "",
            local_wheels=_has_local(stack, lock.wheels),
            local_build_wheels=_has_local(stack, lock.source.build if lock.source else ()),
            install=INSTALL,
            labels=contents.labels(stack, lock),
        )
    except Exception as error:  # A template is a program, and may raise anything.
        if not stack.template:
            raise
        raise _refusal(error, stack.template, stack) from None
    # Jinja drops a block that the parent lacks, and the user's steps with it.
    for block in template.blocks.keys() - BLOCKS:
        raise BadInput(f"there is no block `{block}`.", suggest(block, BLOCKS), stack.template)
    return text


class Stages(NamedTuple):
    system: str
    rest: list[str]  # the lines of every later stage that do something


def stages_of(dockerfile: str) -> Stages:
    """The header is left out, since it names versions that shape no layer."""
    found = re.search(r"(?ms)^(FROM \$\{BASE\} AS system$.*?)^(FROM .*)", dockerfile)
    system, rest = found.groups() if found else ("", dockerfile)
    return Stages(system, [line for line in rest.splitlines() if line.strip()[:1] not in ("", "#")])


def _refusal(error: Exception, template: Path, stack: Stack) -> BadInput:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == template.name]
    where = f"{template}:{lines[-1]}" if lines else stack.where("template")
    fix = f'start it with {{% extends "{OUR_TEMPLATE}" %}} and fill the block `system` or `image`.'
    if isinstance(error, jinja2.TemplateNotFound):
        return BadInput(f"there is no template {error.name}.", f"correct the name; {fix}", where)
    return BadInput(f"the template fails: {str(error)[:300]}.", f"correct it; {fix}", where)

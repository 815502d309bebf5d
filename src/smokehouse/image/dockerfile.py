"""The Dockerfile, from our template or the user's."""

import re
import shlex
import traceback
from importlib.resources import files
from pathlib import Path

import jinja2

from smokehouse.errors import BadInput, suggest
from smokehouse.image import contents
from smokehouse.lock.lockfile import Lock
from smokehouse.matrix.stack import Stack

TEMPLATES = Path(str(files("smokehouse") / "templates"))
OUR_TEMPLATE = "smokehouse/Dockerfile.j2"
BLOCKS = ("system", "image")
INSTALL = f"{contents.PREFIX}/bin/python -I -B /mnt/installer/install_wheels.py /mnt/wheels"


def quoted(text: object) -> str:
    """Text that an ENV or a LABEL takes as it is."""
    return '"' + re.sub(r'([\\"$])', r"\\\1", str(text)) + '"'


def render_dockerfile(stack: Stack, lock: Lock) -> str:
    loaders: list[jinja2.BaseLoader] = [
        jinja2.PrefixLoader({"smokehouse": jinja2.FileSystemLoader(TEMPLATES)})
    ]
    if stack.template:
        loaders.append(jinja2.FileSystemLoader(stack.template.parent, encoding="utf-8-sig"))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": quoted, "shell": shlex.quote}
    vllm = lock.package("vllm")
    try:
        template = environment.get_template(stack.template.name if stack.template else OUR_TEMPLATE)
        text = template.render(
            stack=stack,
            lock=lock,
            vllm=vllm.version if vllm else "",
            prefix=contents.PREFIX,
            apt=contents.apt_packages(stack),
            toolkit=contents.toolkit(lock),
            layers=contents.layers(lock),
            local_wheels=any(pin.path for w in lock.packages if (pin := stack.pin(w.name))),
            install=INSTALL,
        )
    except Exception as error:  # A template is a program, and may raise anything.
        if not stack.template:
            raise
        raise _refusal(error, stack.template, stack) from None
    # Jinja drops a block that the parent lacks, and the user's steps with it.
    for block in template.blocks.keys() - BLOCKS:
        raise BadInput(f"there is no block `{block}`.", suggest(block, BLOCKS), stack.template)
    return text


def _refusal(error: Exception, template: Path, stack: Stack) -> BadInput:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == template.name]
    where = f"{template}:{lines[-1]}" if lines else stack.where("template")
    fix = f'start it with {{% extends "{OUR_TEMPLATE}" %}} and fill the block `system` or `image`.'
    if isinstance(error, jinja2.TemplateNotFound):
        return BadInput(f"there is no template {error.name}.", f"correct the name; {fix}", where)
    return BadInput(f"the template fails: {str(error)[:300]}.", f"correct it; {fix}", where)

import argparse

import yaml

from smokehouse.cli.selection import one_entry
from smokehouse.cli.terminal import Terminal
from smokehouse.hardware.targets import Target
from smokehouse.matrix.fields import target_named
from smokehouse.matrix.stack import cells_named
from smokehouse.release.deploy import for_compose, for_kubernetes, service_for
from smokehouse.release.publish import Publisher

_FORMATS = {"kubernetes": for_kubernetes, "compose": for_compose}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stack", metavar="STACK")
    parser.add_argument("model", metavar="MODEL", help="one of the stack's `models`")
    parser.add_argument("target", metavar="TARGET")
    parser.add_argument("--format", choices=_FORMATS, default="kubernetes")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    matrix, stacks = one_entry(options)
    fitting = [each for each in stacks if cells_named(options.target, each)] or stacks
    stack = next(
        (each for each in fitting if each.name.lower() == options.stack.lower()), fitting[0]
    )
    publisher = Publisher(matrix.repository(), dry_run=True)
    target, history = Target(target_named(options.target)), publisher.history(stack.tag)
    service = service_for(stack, options.model, target, publisher.name, history)
    today = stack.models.get(options.model)
    if today and today.args != service.proof["args"]:
        terminal.note("These are the arguments that were proven. The matrix now has others.")
    if service.proof["rung"] == "launch":
        terminal.note(f"{service.model} has served on a virtual {target}, and on no real one.")
    terminal.answer["manifests"] = manifests = _FORMATS[options.format](service)
    terminal.write(yaml.safe_dump_all(manifests, sort_keys=False))
    return 0

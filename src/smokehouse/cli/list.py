import argparse

from smokehouse.cli.selection import add_selection, selected
from smokehouse.cli.terminal import Terminal

configure = add_selection


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    _, selection = selected(options)
    cells = [(stack, target) for stack, targets in selection for target in targets]
    terminal.answer["cells"] = [{"stack": s.name, "target": t.name} for s, t in cells]
    width = max(len(stack.name) for stack, _ in selection)
    for stack, target in cells:
        promised = ", ".join(stack.promised_on(target))
        terminal.say(f"{stack.name:{width}}  {target.name:10}  {promised}".rstrip())
    return 0

import argparse
import sys
from pathlib import Path

from smokehouse.adhoc.on_card import run_on_card
from smokehouse.adhoc.request import shaped
from smokehouse.cli.terminal import Terminal
from smokehouse.errors import BadInput, Unavailable, first_few
from smokehouse.hardware.targets import Target
from smokehouse.matrix.fields import target_named
from smokehouse.run import wording
from smokehouse.virtual_gpu.cards import CARDS, MOST_CARDS, card_for

_MOST_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="T", required=True, help="such as t4 or sm90")
    text = "default: the oldest that the card and the CUDA runtime allow"
    parser.add_argument("--driver", metavar="V", help=text)
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="default: 1")
    text = "a virtual or conda environment; default: the active one"
    parser.add_argument("--env", type=Path, metavar="DIR", help=text)
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="with its arguments")


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    if options.command or not options.after_dashes:
        raise BadInput(
            "the command must follow `--`.", "write it as in `exec --target t4 -- pytest`."
        )
    if not (product := card_for(Target(target_named(options.target)), [options.target])):
        raise BadInput(f"there is no virtual {options.target}.", f"name one of {', '.join(CARDS)}.")
    if not 1 <= options.gpus <= MOST_CARDS:
        raise BadInput(f"--gpus is {options.gpus}.", f"give 1 to {MOST_CARDS}.")
    driver, output = shaped("driver", options.driver), sys.stderr if options.json else None
    ran = run_on_card(
        options.after_dashes, product, driver, options.gpus, options.env, output, terminal
    )

    log = ran.log
    lost = [wording.of_refusal(each, None) for each in log.refusals if each.is_launch]
    lacked, only_launched = [gap.call for gap in log.gaps], wording.names_of(log.only_launched)
    terminal.answer |= {
        "status": ran.status,
        "card": ran.card.name,
        "driver": ran.card.driver.version,
        "launches": log.launches,
        "executed": wording.names_of(log.executed),
        "by_reference": wording.names_of(log.by_reference),
        "only_launched": only_launched,
        "lacked": lacked,
        "refused": lost,
    }
    for text in lost[:_MOST_SHOWN]:
        terminal.note(f"smokehouse: {text}")
    if log.gaps:
        terminal.note(f"smokehouse: {wording.of_gaps(log.gaps)}")
    if only_launched:
        names = first_few(list(only_launched), _MOST_SHOWN)
        terminal.note(
            f"smokehouse: the virtual card only launched {names}, so numbers may be wrong."
        )
    return Unavailable.exit_code if lacked or only_launched else ran.status

import argparse
from dataclasses import asdict
from typing import Any

from smokehouse.cli.options import image_name
from smokehouse.cli.terminal import MARKS, Terminal
from smokehouse.errors import BadInput
from smokehouse.matrix.schema import GITHUB_ISSUER, Sign
from smokehouse.release.verify import verify
from smokehouse.tools.cosign import Cosign


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=image_name, metavar="REF")
    signer = parser.add_mutually_exclusive_group()
    signer.add_argument("--key", metavar="FILE", help="the signer's public key")
    signer.add_argument("--identity", metavar="URL", help="or the workflow that must have signed")
    parser.add_argument("--issuer", default=GITHUB_ISSUER, metavar="URL", help="default: GitHub's")
    parser.add_argument("--no-layers", action="store_true", help="do not download the layers")


def proof_in_words(proof: dict[str, Any]) -> str:
    places = [
        f"on a {kind} {proof[kind]['name']}"
        + (f" with driver {proof[kind]['driver']}" if "driver" in proof[kind] else "")
        for kind in ("real", "virtual")
        if kind in proof
    ]
    return f"proven to {proof['proven']}, {' and '.join(places) or 'on no card'}"


def run(options: argparse.Namespace, terminal: Terminal) -> int:
    if not (options.key or options.identity):
        fix = "say whom you trust, with --key or --identity."
        raise BadInput("anybody can sign an image.", fix)
    signer = Sign(key=options.key or "", identity=options.identity or "", issuer=options.issuer)
    terminal.answer["verified"] = False
    found = verify(options.image, Cosign(signer), not options.no_layers, terminal)
    terminal.answer |= {"verified": True, **asdict(found.images[0]), **asdict(found)}
    terminal.say(MARKS["pass"], (f" {found.tag}", "bold"), f"\n  {found.image}")
    lines = [("signed by", found.signer)]
    lines.append(("layers", "all intact" if found.layers_checked else "not read"))
    for image in found.images:
        lines.append(("image for", image.arch))
        lines.append(("built by", image.builder + (f", at {image.commit}" if image.commit else "")))
        lines += [("lock", image.lock), ("SBOM", f"{image.components} components")]
        lines += [(target, proof_in_words(proof)) for target, proof in image.targets.items()]
    for label, text in lines:
        terminal.paragraph(text, 14, first=(f"  {label}", "dim"))
    for note in found.notes:
        terminal.paragraph(note, 4, first=("  !", "yellow"))
    return 0

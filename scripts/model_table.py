"""One vLLM's verdict and numbers on three cards for each model of models.toml, as a table.

python scripts/model_table.py [MODEL | CARD]...
"""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from smokehouse.models import download_description, revision_of

STACK = ["vllm==0.35.0", "--python=3.11", "--as-of=2026-12-30"]
CARDS = ("t4", "a100", "h100")
MODELS = tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def config_of(key):
    model = MODELS[key]
    inherited = config_of(model["like"]) if "like" in model else {}
    return inherited | {k: None if v == "null" else v for k, v in model["config"].items()}


def write_model(key, folder):
    model = MODELS[key]
    if name := model.get("tokenizer"):
        described = download_description(name, revision_of(name))
        weights = shutil.ignore_patterns("*.safetensors")  # which a run of that model left there
        shutil.copytree(described, folder, ignore=weights, dirs_exist_ok=True)
    for file, content in {"config.json": config_of(key), **model.get("files", {})}.items():
        Path(folder, file).unlink(missing_ok=True)
        Path(folder, file).write_text(json.dumps(content), encoding="utf-8")
    return folder


def command_for(key, card, folder):
    model = MODELS[key].get("hub") or write_model(key, folder)
    options = [
        f"--target={card}",
        f"--model={model}",
        f"--serve-args={MODELS[key].get('args', '')}",
    ]
    return [sys.executable, "-m", "smokehouse", "check", *STACK, *options, "--no-fixes", "--json"]


def cell_for(key, card):
    """The reasons for what is not clear go to standard error."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command_for(key, card, folder), stdout=subprocess.PIPE)
    answer = json.loads(done.stdout)
    if "errors" in answer:
        return "no answer"
    for finding in answer["findings"]:
        if finding["rule"] in ("run", "memory"):
            print(f"{key} on {card}: {finding['message']}", file=sys.stderr)
    run = answer["cells"][0]["run"]
    numbers = run["numbers"] or {"outcome": "unchecked", "reason": "nothing ran"}
    if numbers["reason"]:
        print(f"{key} on {card} is unchecked, since {numbers['reason']}.", file=sys.stderr)
    return f"{answer['verdict']}, {numbers['outcome']}, {run['seconds'] or 0:.0f} s"


def main(chosen):
    cards = [card for card in CARDS if card in chosen] or CARDS
    print(f"| model | kind | {' | '.join(map(str.upper, cards))} |")
    print("| --- " * (2 + len(cards)) + "|")
    for key in [key for key in MODELS if key in chosen] or MODELS:
        cells = [MODELS[key]["name"], MODELS[key]["kind"], *(cell_for(key, c) for c in cards)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

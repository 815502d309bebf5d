"""`check --model` for a dense 8B model on an A100, beside the last release."""

import json
import subprocess
import tempfile

from measuring import measure
from model_table import command_for
from releases import both_versions


def costs_of(version, model):
    def run(card, **options):
        command = [version.python, *command_for("qwen3-8b", card, model)[1:]]
        return measure(*command, SMOKEHOUSE_CACHE=str(version.cache), **options)

    def cost():
        version.forget("runs")
        with tempfile.TemporaryFile() as answer:
            spent = run("a100", output=answer)
            answer.seek(0)
            numbers = json.load(answer)["cells"][0]["run"].get("numbers")
        return spent, numbers["outcome"] if numbers else "not compared"

    # This installs the stack, and fails: the model does not fit a T4.
    run("t4", errors=subprocess.DEVNULL, statuses=(1,))
    version.forget("compiled")
    return {"with nothing compiled": cost(), "with compilers warm": cost()}


def main():
    with tempfile.TemporaryDirectory() as model, both_versions() as versions:
        costs = {version.name: costs_of(version, model) for version in versions}
    earlier = costs[versions[0].name]
    for name, own in costs.items():
        for work, (cost, numbers) in own.items():
            times = f"{cost.seconds:6.1f} s {earlier[work][0].seconds / cost.seconds:5.1f}x"
            print(f"{name:11}{work:23}{times} {cost.memory / 1e9:5.1f} GB, numbers {numbers}")


main()

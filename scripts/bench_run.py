"""`check --model` for a dense 8B model on an A100, beside the same with nothing compiled.

The stack is installed first, in your own cache. What is compiled goes to a temporary one.
"""

import os
import shutil
import subprocess
import tempfile

from measuring import measure
from model_table import command_for

from smokehouse.files import cache_folder, scratch_folder

SHARED = ("wheels", "unpacked", "environments", "facts", "uv")


def main():
    with tempfile.TemporaryDirectory() as model, scratch_folder() as cache:
        command = command_for("qwen3-8b", "a100", model)
        # This installs the stack, and fails before it compiles: the model does not fit a T4.
        subprocess.run(command_for("qwen3-8b", "t4", model), stdout=subprocess.DEVNULL)
        own = cache_folder()
        os.environ["SMOKEHOUSE_CACHE"] = str(cache)
        for part in SHARED:
            (cache_folder() / part).symlink_to(own / part)

        def cost():
            return measure(*command, errors=subprocess.DEVNULL)

        costs = {"installed, with nothing compiled": cost()}
        shutil.rmtree(cache_folder() / "runs")
        costs |= {"compiler caches warm": cost(), "the same question again": cost()}
    peer = next(iter(costs.values())).seconds
    for name, each in costs.items():
        times = f"{each.seconds:6.1f} s {peer / each.seconds:6.1f}x"
        print(f"{name:34}{times} {each.memory / 1e9:5.1f} GB")


main()

"""vLLM's attention kernel on the virtual card's executor, beside Triton's own interpreter.

    python scripts/bench_executor.py [TARGET...]

It installs the first shipped stack, or finds it in the cache. Each figure is the best of three.
"""

import os
import sys
from pathlib import Path

from smokehouse.adhoc.on_card import run_on_card
from smokehouse.files import scratch_folder, write_bytes
from smokehouse.image.contents import built_layers
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.probes.outcome import FOLDER
from smokehouse.progress import Progress
from smokehouse.run.install import install
from smokehouse.run.protocol import Plan
from smokehouse.run.shipping import probe_files
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

# The launch rung's own prefill, with its answer checked.
TIMED = """
import sys, timeit
from smokehouse.engines.vllm.probes.forward.kernels import by_triton
from smokehouse.probes.forward import cases

batch = cases.batch(cases.PREFILL)
attend = lambda: by_triton(batch, "float16", sys.argv[1]).double().cpu()
assert cases.largest_error(attend(), batch.expected()) < cases.ATTENTION["float16"]
print(min(timeit.repeat(attend, number=1, repeat=3)), file=open("seconds", "w"))
"""


def main():
    stack = read_matrix(Path("matrix.yaml")).stacks[0]
    lock, quiet = current_lock(stack), Progress()
    wheels = [wheel for layer in built_layers(lock, None) for wheel in layer]
    venv = install(wheels, lock.python, Catalog(stack, read_sources(Path())), quiet)
    command = [str(venv / "bin/python"), "-c", TIMED]
    with scratch_folder() as work:
        for name, content in probe_files(Plan((), {})).items():
            write_bytes(work / name, content)
        os.chdir(work)
        os.environ[FOLDER] = str(work)

        def seconds(product, device):
            assert run_on_card([*command, device], product, None, 1, venv, None, quiet).status == 0
            return float(Path("seconds").read_text())

        for product in sys.argv[1:] or ("t4", "a100", "h100", "b200"):
            os.environ["TRITON_INTERPRET"] = "1"
            peer = seconds(product, "cpu")
            os.environ["TRITON_INTERPRET"] = "0"
            ours = seconds(product, "cuda")
            print(f"{product:6} interpreter {peer:6.3f} s  card {ours:6.3f} s {peer / ours:5.1f}x")


main()

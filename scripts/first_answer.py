"""A probe for bench_bake.py: the seconds to a server's first answer, and the compilers that ran."""

import json
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from smokehouse.engines.vllm.probes.forward.server import Server
from smokehouse.engines.vllm.probes.installed_vllm import layout
from smokehouse.probes.forward.model_folder import write_model_folder

# Every Python of the server notes each program that it starts.
WITNESS = """
import sys
def note(event, details):
    if event == "subprocess.Popen":
        with open({log!r}, "a") as log:
            print(*details[1], file=log)
sys.addaudithook(note)
"""
COMPILER = re.compile(r"(?m)^(?:\S*/)?(ninja|nvcc|ptxas|gcc|g\+\+|c\+\+)\S* (?!--version|-v$)")


def run(known, serving):
    folder = Path(tempfile.mkdtemp())
    (folder / "log").touch()
    (folder / "sitecustomize.py").write_text(WITNESS.format(log=str(folder / "log")))
    os.environ.update(layout()["variables"]["patient"], PYTHONPATH=str(folder))
    model = write_model_folder(Path(serving.model.folder))
    arguments = [str(model.folder), *serving.arguments, "--load-format=dummy"]
    started = time.monotonic()
    server = Server([*serving.entrypoint, *arguments], known)
    server.wait_until_ready()
    server.complete(prompt=[1, 2, 3], max_tokens=8, temperature=0.8, top_p=0.9)
    seconds = time.monotonic() - started
    server.stop()
    print((folder / "log").read_text())
    return json.dumps([seconds, Counter(COMPILER.findall((folder / "log").read_text()))])

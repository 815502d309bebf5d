"""The audit beside what it replaces: a cold `uv pip install`, and importing the extensions.

`suggest` stands beside a cold check. Run it on a quiet machine with 15 GB of free disk. Each
command runs once.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import Cost, measure
from uv import find_uv_bin

from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.virtual_gpu.build import build_driver_without_card

STACK = "vllm0.35-cu130"
FLEETS = ("--target=t4,h100 --driver=550", "--target=v100")
IMPORT = "import torch, vllm._C_stable_libtorch, vllm.vllm_flash_attn._vllm_fa2_C"


def install_and_import(folder, pin, lock):
    uv, python = find_uv_bin(), folder / "venv/bin/python"
    subprocess.run([uv, "venv", "-q", f"--python={lock.python}", folder / "venv"], check=True)
    options = [
        f"--python={python}",
        f"--cache-dir={folder / 'uv'}",
        f"--exclude-newer={lock.as_of}",
    ]
    install = measure(uv, "pip", "install", "-q", "--system-certs", *options, pin)
    build_driver_without_card(folder)
    imported = measure(python, "-c", IMPORT, LD_LIBRARY_PATH=str(folder))
    return Cost(install.seconds + imported.seconds, install.received, imported.memory)


def main():
    stack = next(stack for stack in read_matrix(Path("matrix.yaml")).stacks if stack.name == STACK)
    lock, pin = current_lock(stack), str(stack.pin("vllm"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    smokehouse = [sys.executable, "-m", "smokehouse"]
    check = [
        *smokehouse,
        "check",
        pin,
        "--target=sm75",
        f"--python={lock.python}",
        "--as-of=release",
    ]
    with tempfile.TemporaryDirectory() as folder:
        cold = measure(*check, SMOKEHOUSE_CACHE=folder)
        repeated = measure(*check, SMOKEHOUSE_CACHE=folder)
        other = measure(*check, "--target=sm90", SMOKEHOUSE_CACHE=folder)
        measure(*smokehouse, "audit", STACK, SMOKEHOUSE_CACHE=folder)
        warm = measure(*smokehouse, "audit", STACK, SMOKEHOUSE_CACHE=folder)
    with tempfile.TemporaryDirectory() as folder:
        peer = install_and_import(Path(folder), pin, lock)
    for name, cost in (
        ("uv pip install, import", peer),
        ("cold check", cold),
        ("repeated check", repeated),
        ("check of another target", other),
        ("repeated audit", warm),
    ):
        print(
            f"{name:24}{cost.seconds:6.1f} s {peer.seconds / cost.seconds:5.1f}x"
            f"{cost.received / 1e6:7.0f} MB read {cost.received / peer.received:4.0%}"
            f"{cost.memory / 1e6:6.0f} MB of memory"
        )
    for fleet in FLEETS:
        with tempfile.TemporaryDirectory() as folder:
            cost = measure(*smokehouse, "suggest", *fleet.split(), SMOKEHOUSE_CACHE=folder)
        print(
            f"cold suggest {fleet}: {cost.seconds:.1f} s, {cost.seconds / cold.seconds:.1f} cold "
            f"checks, {cost.received / 1e6:.0f} MB read, {cost.memory / 1e6:.0f} MB of memory"
        )


main()

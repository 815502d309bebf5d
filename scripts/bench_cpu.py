"""Tokens a second of the CPU image, with and without the libraries that its entrypoint preloads.

It needs an engine on this machine that has vllm0.30-cpu, and downloads a model of 270 MB.
"""

import statistics
import subprocess
import time
from pathlib import Path

from huggingface_hub import constants, snapshot_download

MODEL, IMAGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "smokehouse/vllm:vllm0.30-cpu"
PROMPTS, TOKENS, ROUNDS = 8, 32, 4  # The first round warms up.
CLIENT = f"""
import json, time, urllib.request
prompts = [f"{{n}}. Once upon a time" for n in range({PROMPTS})]
body = {{"prompt": prompts, "max_tokens": {TOKENS}, "ignore_eos": True, "temperature": 0}}
body["model"] = "{MODEL}"
request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", json.dumps(body).encode())
request.add_header("Content-Type", "application/json")
for _ in range({ROUNDS}):
    started = time.monotonic()
    urllib.request.urlopen(request).read()
    print({PROMPTS * TOKENS} / (time.monotonic() - started))
"""


def docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True)


def rates(*variables):
    options = ["--detach", "--network=none", "--shm-size=1g", *variables]
    options += ["--env=VLLM_CPU_KVCACHE_SPACE=1", "--env=VLLM_HOST_IP=127.0.0.1"]
    options += [f"--volume={Path(constants.HF_HUB_CACHE)}:/root/.cache/huggingface/hub:ro"]
    arguments = [MODEL, "--max-model-len=512", "--enforce-eager"]  # Compiling takes minutes.
    container = docker("run", *options, IMAGE, *arguments).stdout.strip()
    try:
        while "startup complete" not in docker("logs", container).stderr:
            is_running = docker("inspect", "--format={{.State.Running}}", container).stdout
            assert is_running.strip() == "true", docker("logs", container)
            time.sleep(2)
        time.sleep(2)
        said = docker("exec", container, "python", "-c", CLIENT)
        assert not said.returncode, said.stderr
        return list(map(float, said.stdout.split()))[1:]
    finally:
        docker("rm", "--force", container)


snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
without, ours = rates("--env=LD_PRELOAD="), rates()
for name, each in (("nothing preloaded", without), ("tcmalloc and Intel's OpenMP", ours)):
    rate, spread = statistics.median(each), f"{min(each):.1f} to {max(each):.1f}"
    print(f"{name:30}{rate:6.1f} a second {rate / statistics.median(without):5.2f}x ({spread})")

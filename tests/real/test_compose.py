"""The Compose file of the docs, with the CPU image, a cache that is mounted, and no network.

SMOKEHOUSE_CPU_IMAGE names an image in the engine, which saves compiling vLLM.
"""

import json
import os
import re
import subprocess
import sys
import time

import yaml
from huggingface_hub import snapshot_download

from fixtures.shipped import CPU, ROOT, image_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
CLIENT = f"""
import json, urllib.request
request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", b'{json.dumps(QUESTION)}')
request.add_header("Content-Type", "application/json")
print(json.load(urllib.request.urlopen(request))["choices"][0]["text"])
"""


def documented_service():
    block = re.search(r"(?s)```yaml\n(services:.*?)```", (ROOT / "docs/images.md").read_text())
    return yaml.safe_load(block[1])["services"]["vllm"]


def test_it_serves_from_the_mounted_cache(engine, tmp_path):
    tools, home = tmp_path / "tools", tmp_path / "home"
    install = [
        sys.executable,
        ROOT / "scripts/conda_install.py",
        "linux-64",
        tools,
        tools,
        tmp_path / "conda",
    ]
    subprocess.run([*install, "docker-compose"], check=True)
    patterns = ["*.json", "*.txt", "*.safetensors"]
    snapshot_download(MODEL, cache_dir=home / ".cache/huggingface/hub", allow_patterns=patterns)

    service = documented_service()
    del service["runtime"], service["ports"]  # There is no GPU, and no network to publish on.
    service |= {
        "image": os.environ.get("SMOKEHOUSE_CPU_IMAGE") or image_of(CPU),
        "command": f"--model {MODEL}",
        "network_mode": "none",
        "environment": {"VLLM_CPU_KVCACHE_SPACE": "1"},
    }
    (tmp_path / "compose.yaml").write_text(yaml.safe_dump({"services": {"vllm": service}}))

    def compose(*arguments):
        command = [next(tools.rglob("docker-compose")), *arguments]
        variables = os.environ | {"HOME": str(home)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    compose("up", "--detach")
    try:
        while "startup complete" not in compose("logs"):
            assert compose("ps", "--quiet"), compose("logs")
            time.sleep(5)
        time.sleep(2)
        print(compose("logs"))
        assert "Paris" in compose("exec", "-T", "vllm", "python", "-c", CLIENT)
    finally:
        compose("down", "--timeout=5")

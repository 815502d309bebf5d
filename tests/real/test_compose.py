"""The Compose file of the docs, with the CPU image, a cache that is mounted, and no network.

SMOKEHOUSE_CPU_IMAGE names an image in the engine, which saves compiling vLLM.
"""

import os
import re
import time

import yaml
from huggingface_hub import snapshot_download

from fixtures.compose import composed
from fixtures.shipped import CPU, ROOT, image_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def documented_service():
    block = re.search(r"(?s)```yaml\n(services:.*?)```", (ROOT / "docs/images.md").read_text())
    return yaml.safe_load(block[1])["services"]["vllm"]


def test_it_serves_from_the_mounted_cache(engine, tmp_path):
    home, patterns = tmp_path / "home", ["*.json", "*.txt", "*.safetensors"]
    snapshot_download(MODEL, cache_dir=home / ".cache/huggingface/hub", allow_patterns=patterns)
    service = documented_service()
    del service["runtime"]  # There is no GPU.
    service |= {
        "image": os.environ.get("SMOKEHOUSE_CPU_IMAGE") or image_of(CPU),
        "command": f"--model {MODEL}",
        "environment": {"VLLM_CPU_KVCACHE_SPACE": "1"},
    }
    with composed(tmp_path, {"services": {"vllm": service}}, HOME=str(home)) as (compose, complete):
        while "startup complete" not in compose("logs"):
            assert compose("ps", "--quiet"), compose("logs")
            time.sleep(5)
        time.sleep(2)
        prompt = "The capital of France is"
        assert "Paris" in complete(model=MODEL, prompt=prompt, max_tokens=3, temperature=0)

"""A first start with and without what was baked: read-only, with no network and an empty /cache.

    python scripts/bench_bake.py [MATRIX]

The matrix's first stack must have `bake` and a model. The default is vllm0.35-cu130 with Qwen3-0.6B
on an A100. Both starts use one image, so they differ in nothing else. Each runs once.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import yaml

from smokehouse.files import scratch_folder
from smokehouse.image.build import local_name
from smokehouse.image.request import BuildJob, Options
from smokehouse.lock.lockfile import current_lock
from smokehouse.matrix.read import read_matrix
from smokehouse.oci.engine import Engine
from smokehouse.progress import Progress
from smokehouse.results.builds import builds_of
from smokehouse.smoke.baking import plan_of_starts, start_models
from smokehouse.wheels.index import Catalog
from smokehouse.wheels.sources import read_sources

STACK = "vllm0.35-cu130"
QWEN = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
}


def default_matrix(folder):
    matrix = yaml.safe_load(Path("matrix.yaml").read_text())
    model = {"path": "config.json", "args": ["--max-model-len=8192"]}
    own = {"targets": ["a100"], "backends": {}, "bake": True, "models": {"qwen": model}}
    matrix["stacks"] = {STACK: matrix["stacks"][STACK] | own}
    shutil.copytree(Path("images", STACK), folder / "images" / STACK)
    (folder / "config.json").write_text(json.dumps(QWEN))
    (folder / "matrix.yaml").write_text(yaml.safe_dump(matrix))
    return folder / "matrix.yaml"


def first_answer(job, cache, variables):
    image, target = job.engine.image_id(local_name(job.stack)), job.stack.targets[0]
    plan = plan_of_starts(job, image, target, Progress())
    card, model, *_ = plan.probes
    attached = {
        **model.attached,
        "first_answer.py": str(Path(__file__).with_name("first_answer.py")),
    }
    model = replace(model, function="first_answer:run", attached=attached, must_launch=False)
    plan = replace(plan, probes=(card, model), variables={**plan.variables, **variables})
    _, check = start_models(job, image, plan, cache, Progress())
    assert check.outcome == "pass", check.detail
    if os.environ.get("SHOW_LOG"):
        print(check.log)
    return json.loads(check.detail)


def main(work):
    matrix = Path(sys.argv[1]) if sys.argv[1:] else default_matrix(work)
    stack = read_matrix(matrix).stacks[0]
    subprocess.run([sys.executable, "-m", "smokehouse", "lock", f"--matrix={matrix}"], check=True)
    subprocess.run([sys.executable, "-m", "smokehouse", "build", f"--matrix={matrix}"], check=True)
    catalog = Catalog(stack, read_sources(Path()))
    job = BuildJob(stack, current_lock(stack), catalog, Engine(), Options())
    baked, compilers = first_answer(job, work / "baked.tar", {})
    print(f"baked    {baked:5.0f} s, and ran {compilers or 'no compiler'}", flush=True)
    plain, compilers = first_answer(job, work / "plain.tar", {"SMOKEHOUSE_BAKED": "off"})
    print(f"unbaked  {plain:5.0f} s, and ran {compilers}")
    size = builds_of(stack)[0].baked[stack.targets[0].name].size
    print(f"{plain / baked:.1f} times sooner, for {size / 1e6:.1f} MB more to pull")


with scratch_folder() as folder:
    main(folder)

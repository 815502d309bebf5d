"""`check --model` on real wheels: numbers against Transformers, checkpoints, parsers and load."""

import json
import re
from pathlib import Path

import pytest

from smokehouse.engines.vllm.layout import LAYOUT

from fixtures.own_models import QWEN, shapes_of, write_checkpoint, write_qwen
from fixtures.serving import findings_of, run_of
from fixtures.shipped import NEWEST, WITH_XFORMERS, environment_of, patched, smokehouse

SMALL = "--max-num-seqs 4 --max-model-len 2048"
TOOLS = "--enable-auto-tool-choice --reasoning-parser qwen3 --tool-call-parser"


def check(model, arguments=SMALL, environment=None, *more, target="t4"):
    environment = environment or environment_of(NEWEST)
    given = (f"--env={environment}", f"--model={model}", f"--serve-args={arguments}", *more)
    return smokehouse("check", f"--target={target}", "--no-fixes", *given)


def assert_broken(run, words):
    (finding,) = findings_of(run, "run")
    print(finding)
    assert (run.code, words in finding["message"]) == (1, True)


def test_a_sound_model_is_right_in_every_way(tmp_path):
    run = check(write_qwen(tmp_path / "model"), f"{SMALL} {TOOLS} hermes")
    said = run_of(run)["remarks"][0]
    print(said)
    assert (run.code, run_of(run)["numbers"]["outcome"]) == (0, "right")
    for words in ("reasoning reply rightly", "tool call rightly", "25 tensors", "it preempted"):
        assert words in said


def test_the_second_server_can_start_early_since_the_default_page_is_found(tmp_path):
    seen = Path(run_of(check(write_qwen(tmp_path / "model")))["log"]).with_name("observation.json")
    ((file, pattern),) = LAYOUT["default-page"].items()
    (source,) = Path(environment_of(NEWEST)).glob(f"lib/*/site-packages/{file}")
    default = int(re.search(pattern, source.read_text())[1])
    assert json.loads(seen.read_text())["account"]["startup"]["page_size"] == default


def test_a_wrong_parser_is_named(tmp_path):
    run = check(write_qwen(tmp_path / "model"), f"{SMALL} {TOOLS} pythonic")
    assert_broken(run, "--tool-call-parser pythonic does not read")


@pytest.mark.parametrize("fault", ["name", "shape"])
def test_the_loader_refuses_a_tensor_from_its_header(tmp_path, fault):
    shapes, name = shapes_of(QWEN), "model.layers.1.self_attn.k_norm.weight"
    shapes |= (
        {name.replace("k_norm", "key_norm"): shapes.pop(name)} if fault == "name" else {name: [96]}
    )
    write_checkpoint(write_qwen(tmp_path / "model") / "model.safetensors", shapes)
    run = check(tmp_path / "model")
    assert_broken(run, "key_norm" if fault == "name" else "96")
    assert "refuses the checkpoint" in findings_of(run, "run")[0]["fix"]


def test_a_setting_that_an_old_transformers_drops_is_named(tmp_path):
    config = {key: QWEN[key] for key in QWEN if key != "rope_theta"}
    config |= {"rope_parameters": {"rope_theta": 1e6}, "transformers_version": "5.1.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = check(tmp_path, SMALL, environment_of(WITH_XFORMERS), "--backend=triton")
    assert_broken(run, "no `rope_parameters.rope_theta`")


@pytest.mark.parametrize(("factor", "words"), [("2", "are off by"), ("float('nan')", "have NaNs")])
def test_the_block_at_which_numbers_part_is_named(tmp_path, factor, words):
    """Zeros stay zeros, so the model at its full size shows nothing."""
    old = "x = self.act_fn(gate_up)"
    new = f"x = self.act_fn(torch.where(gate_up == 0, gate_up, {factor} * gate_up))"
    environment = patched(tmp_path, "model_executor/models/qwen3.py", old, new)
    run = check(write_qwen(tmp_path / "model"), SMALL, environment)
    assert_broken(run, words)
    assert_broken(run, "differs is model.layers.0.mlp")


def test_a_kernel_that_is_launched_and_does_not_compile_is_broken(tmp_path):
    """The fault is in a template, so only the compiling of that kernel shows it."""
    call = "  BatchPrefillWithPagedKVCacheDevice<KTraits, SAME_KV_STRIDES>(params, smem_storage);\n"
    fault = '  static_assert(sizeof(Params) == 0, "this kernel cannot be compiled");\n'
    header = "../flashinfer/data/include/flashinfer/attention/prefill.cuh"
    environment = patched(tmp_path, header, call, fault + call)
    arguments = f"{SMALL} --enforce-eager --attention-backend FLASHINFER"
    run = check(write_qwen(tmp_path / "model"), arguments, environment, target="a100")
    assert_broken(run, "this kernel cannot be compiled")


def test_a_scheduler_that_stalls_once_its_queue_is_full_is_broken(tmp_path):
    first = "        scheduled_new_reqs: list[Request] = []\n"
    stall = "        while len(self.waiting) > self.max_num_running_reqs + 2:\n            time.sleep(1)\n"
    environment = patched(tmp_path, "v1/core/sched/scheduler.py", first, first + stall)
    assert_broken(check(write_qwen(tmp_path / "model"), SMALL, environment), "that came at once")


@pytest.mark.parametrize(
    "quantization",
    [
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "version": "gemm",
            "zero_point": True,
        },
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_quantized_weights_give_right_numbers(tmp_path, quantization):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"quantization_config": quantization}))
    assert run_of(check(tmp_path))["numbers"]["outcome"] == "right"


@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_a_small_model_is_right_with_its_own_weights(model):
    run = check(model, "--max-num-seqs 4")
    assert (run.code, run_of(run)["numbers"]["outcome"]) == (0, "right")

"""A probe that runs the GPU probes on a CPU, inside a real image. It is copied in among them.

Each call is bound to the stack's real signature or schema. Only the arithmetic behind it is
replaced, except for Triton's kernel, which Triton's own interpreter runs.
"""

import inspect
import os
import tempfile
from pathlib import Path

import numpy as np

from smokehouse.engines.vllm.probes.forward import flash_attention, model, serving, triton_attention
from smokehouse.engines.vllm.probes.installed_vllm import simulate
from smokehouse.probes.forward import (
    cases,
    flashinfer_attention,
    reference,
    tiny_models,
    xformers_attention,
)
from smokehouse.probes.installed import first_module


def attend(q, keys, values, q_starts, scale):
    queries = np.split(q.double().numpy(), list(q_starts[1:-1]))
    sequences = zip(queries, keys, values, strict=True)
    rows = [
        reference.attention(a, k.double().numpy(), v.double().numpy(), scale)
        for a, k, v in sequences
    ]
    return q.new_tensor(np.concatenate(rows))


def bound(function, *arguments, **options):
    call = inspect.signature(function).bind(*arguments, **options)
    call.apply_defaults()
    return call.arguments


def flash(expect):
    import torch

    schema = flash_attention.load_op(f"flash-attention-{expect['flash_attention']}").default._schema
    flash_attention.load_library = lambda *_: None
    (namespace, name), calls = schema.name.split("::"), []

    def kernel(*values):
        given = dict(zip((each.name for each in schema.arguments), values, strict=False))
        calls.append({n: "a tensor" if torch.is_tensor(v) else v for n, v in given.items()})
        k, v = (given[n].tensor_split(given["cu_seqlens_k"][1:-1].tolist()) for n in "kv")
        output = attend(given["q"], k, v, given["cu_seqlens_q"].tolist(), given["softmax_scale"])
        return [output.clone() for _ in range(2 if namespace == "_vllm_fa2_C" else 4)]

    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, kernel, "CPU")
    verdict = flash_attention.run(expect)
    simulate(expect["capability"])
    flash_attention._by_interface(
        expect["flash_attention"], cases.batch(cases.DECODE), "float16", "cpu"
    )
    assert calls[-2] == calls[-1], f"we pass {calls[-2]}, and vLLM {calls[-1]}"
    return verdict


def flashinfer(expect):
    import flashinfer

    def stand_in(real):
        class Wrapper:
            def __init__(self, *arguments, **options):
                assert bound(real.__init__, self, *arguments, **options)["kv_layout"] == "NHD"

            def plan(self, *arguments, **options):
                bound(real.plan, self, *arguments, **options)
                is_relayed = "sm_scale" not in inspect.signature(real.plan).parameters
                given = bound(
                    real._plan_impl if is_relayed else real.plan, self, *arguments, **options
                )
                self.given = {
                    name.removeprefix("paged_kv_"): value for name, value in given.items()
                }

            def run(self, *arguments):
                call, given = bound(real.run, self, *arguments), self.given
                q, (k, v) = call["q"], call["paged_kv_cache"]
                assert (given["q_data_type"], given["num_qo_heads"]) == (q.dtype, q.shape[1])
                assert (given["page_size"], given["num_kv_heads"]) == k.shape[1:3]
                pages = given["indices"].long().tensor_split(given["indptr"][1:-1].tolist())
                ends = [
                    (len(own) - 1) * k.shape[1] + last
                    for own, last in zip(pages, given["last_page_len"], strict=True)
                ]
                k, v = (
                    [c[own].flatten(0, 1)[:end] for own, end in zip(pages, ends, strict=True)]
                    for c in (k, v)
                )
                starts = (
                    given["qo_indptr"].tolist() if "qo_indptr" in given else list(range(len(q) + 1))
                )
                return attend(q, k, v, starts, given["sm_scale"])

        return Wrapper

    for name in ("BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"):
        setattr(flashinfer, name, stand_in(getattr(flashinfer, name)))
    return flashinfer_attention.run(expect)


def xformers(expect):
    import torch
    from xformers import ops

    real = ops.memory_efficient_attention_forward

    def stand_in(*arguments, **options):
        given = bound(real, *arguments, **options)
        q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_bias"))
        ops.fmha.common.Inputs(q, k, v, mask).validate_inputs()
        assert type(mask) in ops.fmha.cutlass.FwOp.SUPPORTED_ATTN_BIAS_TYPES
        assert q.dtype in ops.fmha.cutlass.FwOp.SUPPORTED_DTYPES
        heads = (each[0].flatten(1, 2).transpose(0, 1).double() for each in (q, k, v))
        bias = mask.materialize((q.shape[1], k.shape[1]), torch.float64)
        output = torch.nn.functional.scaled_dot_product_attention(
            *heads, bias, scale=given["scale"]
        )
        return output.transpose(0, 1).reshape(q.shape).to(q.dtype)

    ops.memory_efficient_attention_forward = stand_in
    return xformers_attention.run(expect)


def triton(expect):
    os.environ["TRITON_INTERPRET"] = "1"
    simulate(expect["capability"])
    return triton_attention.run({**expect, "dtypes": ["float16"]})


def engine(expect):
    simulate(expect["capability"])
    import vllm
    from vllm.entrypoints.cli.serve import cmd_init
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.worker.gpu_worker import Worker

    expect = {**expect, "dtype": "bfloat16", "wanted": "flash-attn"}
    for kind in ("llama", "gemma2"):
        folder = Path(tempfile.mkdtemp())
        tiny_models.make_model(kind).write(folder)
        arguments = model.engine_arguments(vllm, folder, expect)
        bound(vllm.LLM.__init__, None, **arguments)
        assert vllm.EngineArgs(**arguments).create_model_config().get_head_size() == 128
    bound(vllm.LLM.generate, None, [], model.sampling(vllm), use_tqdm=False)
    bound(vllm.LLM.collective_rpc, None, "method")
    bound(Worker.get_model, None)
    layer = first_module(
        "vllm.model_executor.layers.attention.attention", "vllm.attention.layer", package="vllm"
    )
    assert {"impl", "attn_backend"} <= set(layer.Attention.__init__.__code__.co_names)
    parser = FlexibleArgumentParser()
    cmd_init()[0].subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", *serving.serve_arguments(folder, expect)])
    assert parsed.return_tokens_as_token_ids
    assert parsed.skip_tokenizer_init
    return "the engine and the server take the probes' arguments, and both models' configurations."


def run(expect):
    return globals()[expect["part"]]({**expect, "device": "cpu"})

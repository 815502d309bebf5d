"""A server's figures, in the words of several releases."""

import pytest

from smokehouse.engines.vllm import remedies
from smokehouse.engines.vllm.probes.forward.server import read_startup
from smokehouse.engines.vllm.remedies import GIB
from smokehouse.engines.vllm.symptoms import FIGURES


@pytest.mark.parametrize(
    ("log", "weights", "cache", "tokens", "margin"),
    [
        ("Loading model weights took 2.0000 GB\nthe rest of the memory reserved for KV Cache is 4.00GiB.\nMaximum concurrency for 4096 tokens per request: 8.00x", 2, 4, 28672, 0.5),
        ("Model loading took 2.0 GiB\nModel loading took 3.0 GiB\nAvailable KV cache memory: 5.00 GiB\nAvailable KV cache memory: 1.00 GiB\nthe estimated maximum model length is 8192.", 3, 1, 4096, 0.5),
        ("Model loading took 2.0 GiB memory\nAvailable KV cache memory: 7.00 GiB\nMaximum concurrency for 8,192 tokens per request: 2.00x\n[extensible_kv_cache.py:546] Extended KV cache to 96 blocks (6.00 GiB).", 2, 6, 12288, 1.5),
        ("Model loading took 14.0 GiB\nAvailable KV cache memory: -2.00 GiB", 14, -2, 0, 0.5),
    ],
)  # fmt: skip
def test_memory(log, weights, cache, tokens, margin):
    startup = read_startup(log, FIGURES)
    assert (startup.weights, startup.cache) == (weights * GIB, cache * GIB)
    assert (remedies.sure_tokens(startup, 1), remedies.margin(startup, 1)) == (tokens, margin * GIB)


@pytest.mark.parametrize(
    ("log", "backend"),
    [
        ("Using Flash Attention backend on V1 engine.", "FLASH_ATTN"),
        ("Using FlashInfer backend on V1 engine.", "FLASHINFER"),
        ("Using AttentionBackendEnum.TRITON_ATTN backend.", "TRITON_ATTN"),
        ("Using TRITON_MLA attention backend out of potential backends\nUsing TRITON backend for Unquantized MoE", "TRITON_MLA"),
        ("nothing", None),
    ],
)  # fmt: skip
def test_backend(log, backend):
    assert read_startup(log, FIGURES).backend == backend

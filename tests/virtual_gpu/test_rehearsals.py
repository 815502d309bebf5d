"""Fewer CUDA graphs, on a stand-in for vLLM's configuration."""

from types import SimpleNamespace

import pytest

from smokehouse.engines.vllm.references import rehearsals

USUAL = [1, 2, 4, *range(8, 256, 8), *range(256, 401, 16)]
FEWER = [1, 2, 4, 8, 16, 32, 64, 128, 256, 400]


def chosen(*lists, **given):
    class VllmConfig:
        def _set_cudagraph_sizes(self):
            for name in lists:
                setattr(graphs, name, getattr(graphs, name) or USUAL)
            graphs.max_cudagraph_capture_size = max(getattr(graphs, lists[0]))

    unset = dict.fromkeys(("cudagraph_capture_sizes", "compile_sizes", *lists))
    config = VllmConfig()
    graphs = config.compilation_config = SimpleNamespace(**unset | given)
    rehearsals.AFTER_IMPORT["vllm.config.vllm"](SimpleNamespace(VllmConfig=VllmConfig))
    config._set_cudagraph_sizes()
    return [getattr(graphs, name) for name in lists]


@pytest.mark.parametrize(
    "lists",
    [
        ["cudagraph_capture_sizes"],
        ["prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"],
    ],
)
def test_only_sizes_that_vllm_chose_are_thinned_and_only_if_a_probe_asks(lists, monkeypatch):
    assert chosen(*lists) == [USUAL] * len(lists)
    monkeypatch.setenv("SMOKEHOUSE_SKIPS_REHEARSALS", "1")
    assert chosen(*lists) == [FEWER] * len(lists)
    assert chosen(*lists, **{lists[0]: [24, 32]})[0] == [24, 32]
    assert chosen(*lists, compile_sizes=[24])[0] == USUAL

"""Less of what a server does only to be faster later. Real Triton is in tests/real."""

from types import SimpleNamespace

import pytest

from smokehouse.engines.vllm.probes.forward.arguments import skips_rehearsals
from smokehouse.engines.vllm.references import rehearsals
from smokehouse.run.protocol import Known, Serving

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


def test_one_variant_of_a_kernel_is_compiled_ahead_if_a_probe_asks(monkeypatch):
    def compiled():
        class VllmTritonJitKernel:
            def compile_many(self, keys):
                return list(keys)

        change = rehearsals.AFTER_IMPORT["vllm.model_executor.warmup.jit_warmup_triton_helper"]
        change(SimpleNamespace(VllmTritonJitKernel=VllmTritonJitKernel))
        return VllmTritonJitKernel().compile_many(dict.fromkeys("abc"))

    assert compiled() == ["a", "b", "c"]
    monkeypatch.setenv("SMOKEHOUSE_SKIPS_REHEARSALS", "1")
    assert compiled() == ["a"]


@pytest.mark.parametrize(
    ("known", "arguments", "skips"),
    [
        (Known(on_virtual_card=True), ("--jit-monitor-mode", "warn"), True),
        (Known(on_virtual_card=True), ("--jit_monitor_mode=error",), False),
        (Known(on_virtual_card=True, compiles_whole=True), (), False),
        (Known(), (), False),
    ],
)
def test_nothing_is_skipped_on_a_real_card_in_a_bake_or_for_a_strict_server(
    known, arguments, skips
):
    assert skips_rehearsals(known, Serving((), arguments=arguments)) == skips

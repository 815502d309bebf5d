"""The parts of the judge that need no torch. tests/real/test_own_model.py has the rest."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokehouse.engines.vllm.probes.forward.questions import completion_answer
from smokehouse.probes.judge.agreement import error_between
from smokehouse.probes.judge.cutting import cut_down
from smokehouse.probes.outcome import CannotTell

from fixtures.own_models import QWEN


def kinds_in(config):
    text = config.get("text_config", config)
    types = text.get("layer_types") or ["full"] * text["num_hidden_layers"]
    assert len(types) == text["num_hidden_layers"]
    return {(kind, n < text.get("first_k_dense_replace", 0)) for n, kind in enumerate(types)}


@given(
    key_heads=st.sampled_from([1, 2, 4, 8, 16]),
    group=st.integers(1, 8),
    head=st.sampled_from([64, 80, 96, 128]),
    cards=st.sampled_from([1, 2, 4, 8]),
)
def test_heads_keep_their_size_and_ratio_and_still_divide_among_cards(
    key_heads, group, head, cards
):
    heads = key_heads * group
    cards = math.gcd(cards, heads)
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "hidden_size": heads * head,
    }
    whole = QWEN | sizes | {"head_dim": head, "num_hidden_layers": 40}
    cut = cut_down(whole, cards, kinds_in)
    assert cut["hidden_size"] == head * cut["num_attention_heads"]
    assert cut["num_attention_heads"] % cards == 0
    assert cut["num_key_value_heads"] >= min(key_heads, 2)
    assert key_heads == 1 or cut["num_attention_heads"] == group * cut["num_key_value_heads"]
    changed = {key for key in whole if cut[key] != whole[key]}
    assert changed <= {*sizes, "num_hidden_layers", "intermediate_size", "vocab_size"}


def test_no_card_gets_a_part_of_a_quantized_block():
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "v_head_dim"), 128)
    deepseek = QWEN | heads | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "hidden_size": 7168}
    assert cut_down(deepseek, 8, kinds_in)["num_attention_heads"] == 8
    in_blocks = {"quantization_config": {"weight_block_size": [128, 128]}}
    assert cut_down(deepseek | in_blocks, 8, kinds_in)["num_attention_heads"] == 16


def test_each_kind_of_layer_and_each_setting_stays():
    rope = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    experts = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    layers = {"num_hidden_layers": 60, "layer_types": (["sliding"] * 5 + ["full"]) * 10}
    text = (
        QWEN
        | experts
        | layers
        | {"first_k_dense_replace": 3, "sliding_window": 1024, "rope_scaling": rope}
    )
    vision = {"depth": 27, "hidden_size": 1152, "out_hidden_size": 4096}
    cut = cut_down({"text_config": text, "vision_config": vision}, 1, kinds_in)
    text = cut["text_config"]
    assert (text["layer_types"], text["sliding_window"]) == (["sliding", "full", "sliding"], 64)
    assert [text[key] for key in (*experts, "rope_scaling")] == [32, 8, 8, 4, rope]
    assert cut["vision_config"] == vision | {"depth": 2, "out_hidden_size": text["hidden_size"]}


def test_a_kind_of_layer_that_comes_too_late_is_no_pass():
    layers = {"num_hidden_layers": 40, "layer_types": ["a", "b"] * 19 + ["c", "c"]}
    with pytest.raises(CannotTell, match="one of each kind"):
        cut_down(QWEN | layers, 1, kinds_in)


@pytest.mark.parametrize(
    ("wrong_positions", "value", "has_experts", "error"),
    [(1, 2, False, 2), (1, 2, True, 0), (11, 2, True, 2), (1, math.nan, True, math.inf)],
)
def test_only_experts_excuse_a_few_positions_and_never_a_nan(
    wrong_positions, value, has_experts, error
):
    wanted, got = np.zeros((2, 3, 20, 6))
    got[1, :wrong_positions, 4] = value
    assert error_between(got, wanted, has_experts) == error


def test_numbers_that_are_missing_are_wrong():
    assert error_between([np.zeros((1, 6))], [np.zeros((20, 6))], False) == math.inf
    assert error_between([], [], False) == math.inf


@pytest.mark.parametrize("top", [{f"token_id:{n}": None for n in range(5)}, {"token_id:0": -1.0}])
def test_a_null_or_a_missing_log_probability_is_a_nan(top):
    reported = {"tokens": ["token_id:0"], "token_logprobs": [-1.0], "top_logprobs": [top]}
    answer = completion_answer({"prompt": [1]}, {"logprobs": reported}, {"logprobs": None})
    assert error_between([answer.numbers], [np.full((1, 6), -1.0)], False) == math.inf

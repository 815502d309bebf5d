"""The verdict on numbers: what must fail it."""

import numpy as np
import pytest

from smokehouse.probes.forward import cases, reference, tiny_models
from smokehouse.probes.forward.tiny_models import NEW_TOKENS, Completion
from smokehouse.probes.outcome import CannotTell, Mismatch

from fixtures.completions import completion_by


def completions_by(model):
    return [completion_by(model, tiny_models.prompts()[2])]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_dropped_setting_or_a_changed_weight_fails_in_the_coarsest_dtype(kind):
    model = tiny_models.make_model(kind)
    completions = completions_by(model)
    assert tiny_models.judge(kind, model, completions, "float32", False).comparison.is_right
    assert len(set(completion_by(model, tiny_models.prompts()[0]).tokens)) > NEW_TOKENS // 2
    spoiled = dict(model.spoiled())
    assert len(spoiled) == (5 if kind == "gemma2" else 2)
    for other in spoiled.values():
        with pytest.raises(Mismatch, match="is off by"):
            tiny_models.judge(kind, model, completions_by(other), "bfloat16", True)


def test_missing_numbers_and_a_wrong_choice_of_token_fail():
    model = tiny_models.make_model("llama")
    ((prompt, tokens, top),) = completions_by(model)
    for wrong in (
        [],
        [Completion(prompt, tokens[:1], top[:1])],
        [Completion(prompt, tokens, [{}] * NEW_TOKENS)],
        [Completion(prompt, tokens, [*top[:-1], dict.fromkeys(top[-1], float("nan"))])],
        [Completion(prompt, [*tokens[:-1], min(top[-1], key=top[-1].get)], top)],
    ):
        with pytest.raises(Mismatch):
            tiny_models.judge("llama", model, wrong, "bfloat16", False)


def test_a_tolerance_that_would_pass_anything_is_no_pass(monkeypatch):
    monkeypatch.setitem(cases.LOG_PROBABILITIES, "bfloat16", 100)
    model = tiny_models.make_model("llama")
    with pytest.raises(CannotTell, match="would also pass"):
        tiny_models.judge("llama", model, completions_by(model), "bfloat16", False)


def test_attention_on_a_case_worked_by_hand():
    q = np.ones((2, 2, 1))
    k, v = np.log([1.0, 3.0, 4.0]).reshape(3, 1, 1), np.array([8.0, 4.0, 1.0]).reshape(3, 1, 1)
    assert reference.attention(q, k, v, 1.0)[:, 0, 0] == pytest.approx([5, 3])
    assert reference.attention(q, k, v, 1.0, window=2)[:, 1, 0] == pytest.approx([5, 16 / 7])


def test_inputs_lose_nothing_in_sixteen_bits_and_pages_hold_the_same_keys():
    batch = cases.batch(cases.DECODE)
    assert np.array_equal(batch.k.astype(np.float16), batch.k)
    assert not (batch.k.astype(np.float32).view(np.uint32) & 0xFFFF).any()
    cache = batch.paged(16)
    assert np.array_equal(np.concatenate(cache.k[cache.table[2]])[:301], batch.k[-301:])
    assert list(cache.order) != sorted(cache.order)

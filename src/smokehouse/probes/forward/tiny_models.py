"""Two seeded models of two layers, and the verdict on a completion by one."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from smokehouse.portable.model_files import header_for
from smokehouse.probes.outcome import Account, CannotTell

from . import cases, reference

NEW_TOKENS, TOP, MAX_LENGTH = 8, 20, 256
_SHAPE: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": MAX_LENGTH,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500000.0,  # not the default, so that a stack which drops it is far off
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}
_KINDS: dict[str, dict[str, Any]] = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"],
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 128,
        "sliding_window": 64,
        # Far lower than a real Gemma's, so that a kernel that drops one is far off.
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": True,
    },
}


class Completion(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    top: list[dict[int, float]]  # for each new token, the likeliest ones' log-probabilities


class Model(NamedTuple):
    config: dict[str, Any]
    weights: dict[str, Any]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        header, at = {}, 0
        for name, values in self.weights.items():
            span = [at, at := at + 4 * values.size]
            header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": span}
        data = (values.astype("<f4").tobytes() for values in self.weights.values())
        content = b"".join((header_for({"__metadata__": {"format": "pt"}, **header}), *data))
        (folder / "model.safetensors").write_bytes(content)

    def error_of(self, completions: Sequence[Completion]) -> float:
        """The reference is fed the tokens that were chosen, so a near tie cannot derail it."""
        errors = []
        for prompt, tokens, top in completions:
            if not (len(tokens) == len(top) == NEW_TOKENS and min(map(len, top)) >= TOP):
                return float("inf")
            rows = reference.log_probabilities(*self, prompt + tokens)[len(prompt) - 1 : -1]
            for row, token, reported in zip(rows, tokens, top):
                errors.append(cases.largest_error(list(reported.values()), row[list(reported)]))
                errors.append((row.max() - row[token]) / 2)  # Two errors can swap two tokens.
        return float(max(errors, default="inf"))

    def spoiled(self) -> Iterator[tuple[str, Model]]:
        for setting in ("attn_logit_softcapping", "final_logit_softcapping", "sliding_window"):
            if self.config.get(setting):
                yield f"no {setting}", self._replace(config={**self.config, setting: None})
        yield "the default rope_theta", self._replace(config={**self.config, "rope_theta": 1e4})
        name = "model.layers.1.self_attn.k_proj.weight"
        yield "a changed weight", self._replace(weights={**self.weights, name: -self.weights[name]})


def config_of(kind: str) -> dict[str, Any]:
    return {"model_type": kind, **_SHAPE, **_KINDS[kind]}


def make_model(kind: str) -> Model:
    config = config_of(kind)
    random, is_gemma = np.random.RandomState(0), kind == "gemma2"
    hidden, heads = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]

    def matrix(rows: int, gain: float = 1.0) -> Any:
        return gain * random.standard_normal((rows, hidden)) / hidden**0.5

    def gains() -> Any:  # Gemma adds the 1 itself.
        return (not is_gemma) + 0.1 * random.standard_normal(hidden)

    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
    # Gemma's embedding is also its last layer, and is scaled up on the way in.
    weights = {"model.embed_tokens": matrix(config["vocab_size"], 2 if is_gemma else hidden**0.5)}
    for number in range(config["num_hidden_layers"]):
        layer = {f"{name}_layernorm": gains() for name in norms}
        # Sharp attention, so that each token's output hangs on which others it saw.
        layer |= {"self_attn.q_proj": matrix(hidden, 2), "self_attn.k_proj": matrix(heads)}
        layer |= {"self_attn.v_proj": matrix(heads), "self_attn.o_proj": matrix(hidden)}
        layer |= {f"mlp.{name}_proj": matrix(hidden) for name in ("gate", "up", "down")}
        weights |= {f"model.layers.{number}.{name}": values for name, values in layer.items()}
    weights["model.norm"] = gains()
    if is_gemma:  # With mixed signs, the last token's own embedding no longer chooses the next.
        weights["model.norm"] -= 2 * random.randint(2, size=hidden)
    else:
        weights["lm_head"] = matrix(config["vocab_size"], 2)
    exact = {f"{name}.weight": cases.exact_in_any_dtype(w) for name, w in weights.items()}
    return Model(config, exact)


def prompts() -> list[list[int]]:
    """Of unlike lengths, and two of them past Gemma's window."""
    random = np.random.RandomState(2)
    return [random.randint(3, _SHAPE["vocab_size"], n).tolist() for n in (5, 37, 130, 200)]


def judge(
    subject: str, model: Model, completions: Sequence[Completion], dtype: str, on_gpu: bool
) -> Account:
    """A pass counts only if the same answers would have failed against a spoiled reference."""
    allowed = cases.tolerance(cases.LOG_PROBABILITIES, dtype, on_gpu)
    error = model.error_of(completions)
    margins = {change: spoiled.error_of(completions) for change, spoiled in model.spoiled()}
    alike = [
        f" computes as if it had {change}, and" for change in margins if margins[change] <= allowed
    ]
    wrong = f"{subject}{''.join(alike[:1])} in its log-probabilities"
    comparison = cases.require_close(wrong, error, allowed)
    for change, margin in margins.items():
        if margin <= allowed:
            raise CannotTell(f"{subject} would also pass for a model with {change}.")
    spoilt = ", ".join(f"{margin:.2g} with {change}" for change, margin in margins.items())
    text = f"{subject} agrees with the float64 reference to {error:.1e} ({spoilt})."
    return Account(text, comparison=comparison)

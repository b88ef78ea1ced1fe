"""Importing Hugging Face folders, against T5's forward pass written out in NumPy."""

import numpy as np
import pytest
import sentencepiece
import toy
from t5_folders import KINDS, random_tensors, write_folder

from mtf_model import MtfModel, UsageError


def log_likelihood(tensors, inputs, targets):
    """For sequences under 8 tokens, where each distance has a position bucket of its own."""
    w = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in tensors.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name]

    def attend(x, memory, at, bias=0.0):
        q, k, v = (
            (y @ w[f"{at}.{m}"].T).reshape(len(y), 3, 4)
            for y, m in zip((x, memory, memory), "qkv", strict=True)
        )
        shares = np.exp(np.einsum("qhd,khd->qkh", q, k) + bias)
        shares /= shares.sum(1, keepdims=True)
        return np.einsum("qkh,khd->qhd", shares, v).reshape(len(x), 12) @ w[f"{at}.o"].T

    def feed_forward(x, at):
        if f"{at}.wi" in w:
            return np.maximum(x @ w[f"{at}.wi"].T, 0) @ w[f"{at}.wo"].T
        gate = x @ w[f"{at}.wi_0"].T
        gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        return gelu * (x @ w[f"{at}.wi_1"].T) @ w[f"{at}.wo"].T

    def stack(name, ids, memory=None):
        x = w["shared"][ids]
        ahead = np.arange(len(ids)) - np.arange(len(ids))[:, None]
        table = w[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"]
        bias = table[np.abs(ahead) + 16 * (ahead > 0)]
        if memory is not None:
            bias = np.where(ahead[..., None] > 0, -np.inf, bias)
        for block in range(1 if memory is None else 2):
            at = f"{name}.block.{block}.layer"
            normed = norm(x, f"{at}.0.layer_norm")
            x = x + attend(normed, normed, f"{at}.0.SelfAttention", bias)
            if memory is not None:
                x = x + attend(norm(x, f"{at}.1.layer_norm"), memory, f"{at}.1.EncDecAttention")
            last = f"{at}.{1 if memory is None else 2}"
            x = x + feed_forward(norm(x, f"{last}.layer_norm"), f"{last}.DenseReluDense")
        return norm(x, f"{name}.final_layer_norm")

    hidden = stack("decoder", [0, *targets[:-1]], stack("encoder", inputs))
    logits = hidden @ (w["lm_head"] if "lm_head" in w else w["shared"] / 4).T
    return (logits[range(len(targets)), targets] - np.log(np.exp(logits).sum(-1))).sum()


@pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)
def test_an_imported_model_scores_as_its_formula_does(config, data, tmp_path):
    tensors = random_tensors(config)
    tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"]
    model = MtfModel(tmp_path / "run", sequence_length=8)
    model.import_pretrained(write_folder(tmp_path / "theirs", data, config, tensors))
    encode = sentencepiece.SentencePieceProcessor(str(data / "words.model"), add_eos=True).encode
    expected = [
        log_likelihood(tensors, encode(inputs), encode(targets)) for inputs, targets in toy.TEST
    ]
    np.testing.assert_allclose(model.score(toy.INPUTS, toy.TARGETS)[0], expected, 0, 1e-4)


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        (
            {},
            lambda t: t.pop("decoder.final_layer_norm.weight"),
            "lacks 1 tensor, such as decoder.final",
        ),
        ({}, lambda t: t.update({"classifier.weight": np.ones(3)}), "no place for 1 tensor"),
        ({}, lambda t: t.update({"lm_head.weight": -t["shared.weight"]}), "their values differ"),
        ({"d_ff": 32}, None, "d_ff=32"),
        ({"model_type": "bert"}, None, "has model_type 'bert'"),
        ({"relative_attention_max_distance": 64}, None, "max_distance 64"),
        ({"feed_forward_proj": "gelu"}, None, "activation 'gelu'"),
    ],
)
def test_every_tensor_and_setting_is_accounted_for(config, edit, message, data, tmp_path):
    tensors = random_tensors(KINDS["t5"])
    if edit:
        edit(tensors)
    folder = write_folder(tmp_path / "theirs", data, {**KINDS["t5"], **config}, tensors)
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path / "run").import_pretrained(folder)
    assert not (tmp_path / "run").exists()

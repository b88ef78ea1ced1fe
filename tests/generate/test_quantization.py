"""`quantize="int8"`, against its formula and against float32."""

import json

import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy

from mtf_model import MtfModel, UsageError


def rounded(rows):
    scales = np.abs(rows).max(axis=1, keepdims=True) / 127
    return np.rint(rows / scales) * scales


@pytest.mark.parametrize("mesh_shape", [None, "batch:2,model:2"])
@pytest.mark.parametrize(
    "name", ["shared/embedding", "decoder/block_000/layer_002/DenseReluDense/wo/kernel"]
)
def test_a_product_rounds_each_row_and_each_outputs_weights(name, mesh_shape, untrained):
    matrix = toy.weights(untrained)[name].astype(float)
    matrix = matrix if "embedding" in name else matrix.T
    random = np.random.default_rng(0)
    rows = random.normal(size=(4, matrix.shape[1])) * [[1], [100], [0.01], [1]]
    mixture = random.normal(size=len(matrix))

    def mixed_product(model, features, variable_dtype):
        inputs = features["inputs"]
        model.call_simple(inputs, inputs, False, "eval", variable_dtype)
        weight = inputs.graph.name_to_variable[name].value
        outer, inner = weight.shape.dims[:: 1 if "embedding" in name else -1]
        batch = inputs.shape.dims[0]
        left = mtf.import_tf_tensor(inputs.mesh, rows.astype("float32"), [batch, inner])
        weights = mtf.import_tf_tensor(inputs.mesh, mixture.astype("float32"), [outer])
        return mtf.einsum([mtf.einsum([left, weight], [batch, outer]), weights], [batch])

    model = MtfModel(untrained, quantize="int8", predict_fn=mixed_product, mesh_shape=mesh_shape)
    results, _ = model.score(["red"] * 4, ["rot"] * 4)
    expected = rounded(rows) @ rounded(matrix).T @ mixture
    np.testing.assert_allclose(results, expected, rtol=2e-5)
    assert not np.allclose(rows @ matrix.T @ mixture, expected, rtol=1e-3)


@pytest.mark.parametrize("precision", ["float32", toy.long("bfloat16")])
def test_a_trained_model_keeps_its_answers(precision, trained, data, command, tmp_path):
    plain = MtfModel(trained()).eval("toy", summary_dir=tmp_path)
    status, output, errors = command(
        *("eval", "--model_dir", trained(), "--data", data / "test.csv", "--json"),
        *("--summary_dir", tmp_path, "--quantize", "int8", "--precision", precision),
    )
    assert status == 0
    assert "int8 products" in errors
    metrics = json.loads(output)
    assert metrics["accuracy"] == pytest.approx(plain["accuracy"], abs=100 / 23)
    assert 1e-6 < abs(metrics["loss"] - plain["loss"]) < 0.02


@pytest.mark.parametrize("mesh_shape", [None, toy.long("batch:2")])
def test_gpt2s_few_huge_channels_do_not_drown_the_others(mesh_shape, tmp_path):
    """If the logits' input were rounded only once, a log-probability would be off by about 1."""
    exact = MtfModel(tmp_path, sequence_length=64)
    exact.import_pretrained("distilbert/distilgpt2")
    model = MtfModel(tmp_path, sequence_length=64, quantize="int8", mesh_shape=mesh_shape)
    prompts = ["The river", "Bread is made from", "On Monday the council voted to", "She said"]
    target = " the one that we had all been waiting for"

    def decoded(each):
        outputs = each.generate(prompts, logprobs=0, choices=[target])
        return np.array([token.logprob for output in outputs for token in output.tokens])

    def scored(each):
        return np.array(each.score(prompts, [target] * 4)[0]) / 10**0.5  # Ten errors add up.

    assert toy.rms(decoded(model) - decoded(exact)) < 0.5
    assert toy.rms(scored(model) - scored(exact)) < 0.5


def test_what_cannot_be_quantized_is_refused(untrained, data, tmp_path):
    with pytest.raises(UsageError, match=r"quantize='int4'.*int8"):
        MtfModel(untrained, quantize="int4")
    with pytest.raises(UsageError, match="quantize='int8' needs the xla runtime"):
        MtfModel(untrained, quantize="int8", runtime="estimator")
    with pytest.raises(UsageError, match="nor an export"):
        MtfModel(untrained, quantize="int8").export(tmp_path / "exported")
    ensemble = toy.model(tmp_path, data, ["Unitransformer.ensemble = 2"], quantize="int8")
    ensemble.train("toy", 0)
    with pytest.raises(UsageError, match="weights of two dimensions"):
        ensemble.generate("red")

"""`PipelineModel`: any list of layers, with ties, tuples and masks."""

import runpy

import gin
import jax
import jax.numpy as jnp
import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import UsageError
from mtf_model.pipeline import LayerSpec, PipelineModel, TiedLayerSpec, weight

ALEXNET = runpy.run_path(str(toy.ROOT / "examples/alexnet.py"))
SETTINGS = {**toy.SGD, "learning_rate_schedule": 0.02, "log_every": 1, "save_checkpoints_steps": 1}


def five_steps(model, inputs, labels):
    model.train(inputs, labels, 0)
    model.train(inputs, labels, 5)
    return model


def alexnet(path, **settings):
    parts = (ALEXNET[name] for name in ("LAYERS", "cross_entropy", "INPUT_DIMS"))
    five_steps(
        PipelineModel(path, *parts, microbatches=4, **SETTINGS, **settings), *ALEXNET["digits"]()
    )
    return path


@pytest.fixture(scope="module")
def whole_alexnet(tmp_path_factory):
    return alexnet(tmp_path_factory.mktemp("alexnet"))


@pytest.mark.parametrize(
    "settings",
    [
        {
            "pipeline_stages": 4,
            "partition": "type:Convolution",
            "recompute": "full",
            "recompute_group": 3,
        },
        long({"pipeline_stages": 2}),
        long({"pipeline_stages": 4, "partition": [1, 2, 15]}),
        long({"mesh_shape": "stage:2,batch:2,model:2"}),
    ],
    ids=str,
)
def test_alexnet_trains_as_one_device_does(settings, whole_alexnet, tmp_path):
    assert_same_training(alexnet(tmp_path, **settings), whole_alexnet)


@gin.configurable
class Tables:
    def __init__(self, width):
        self.words = weight("word_table", f"vocab:10,d_model:{width}")
        self.positions = weight("positions", f"length:4,d_model:{width}")

    def __call__(self, ids):
        x = mtf.gather(self.words, ids, self.words.shape[0]) + self.positions
        return x, x


@gin.configurable
def mix(pair):
    x, skip = pair
    return mtf.tanh(x * weight("gain", x.shape.dims[-1:])), skip


@gin.configurable
def join(pair):
    return pair[0] + pair[1]


@gin.configurable
def to_logits(tables, x):
    return mtf.einsum([x, tables.words], reduced_dims=x.shape.dims[-1:])


@gin.configurable
def token_losses(logits, labels):
    return mtf.layers.softmax_cross_entropy_with_logits(logits, labels, logits.shape.dims[-1])


def is_real(labels):
    return mtf.greater(labels, 0)


def tied(attribute="words"):
    return [
        TiedLayerSpec("table", Tables, 6, tied_weight_attr=attribute),
        *(mix, join),
        TiedLayerSpec("table", Tables, 6, forward_fn=to_logits, tied_weight_attr=attribute),
    ]


IDS = np.random.default_rng(0).integers(1, 10, (8, 4))
LABELS = np.roll(IDS, 1) * (np.arange(4) <= np.array([0, 3, 0, 1, 3, 2, 0, 0])[:, None])


def formula(weights):
    words = weights["layer_000/word_table"]
    x = words[IDS] + weights["layer_000/positions"]
    logits = (jnp.tanh(x * weights["layer_001/gain"]) + x) @ words.T
    nats = -jnp.take_along_axis(jax.nn.log_softmax(logits), LABELS[..., None], -1)[..., 0]
    return jnp.sum(nats * (LABELS > 0)) / np.sum(LABELS > 0), logits


@pytest.mark.quick
def test_tied_layers_tuples_and_a_mask_follow_their_formula(tmp_path):
    def model(**settings):
        dims = ["length"]
        return PipelineModel(
            tmp_path, tied(), token_losses, dims, dims, is_real, **SETTINGS, **settings
        )

    pipelined = five_steps(model(pipeline_stages=4, microbatches=4), IDS, LABELS)
    model().train(IDS, LABELS, 6)
    weights = toy.weights(tmp_path, 0)
    assert sorted(weights) == ["layer_000/positions", "layer_000/word_table", "layer_001/gain"]
    for objective in toy.logged(tmp_path, "objective"):
        (expected, _), gradients = jax.value_and_grad(formula, has_aux=True)(weights)
        assert objective == pytest.approx(float(expected), abs=1e-5)
        weights = {name: np.array(w - 0.02 * gradients[name]) for name, w in weights.items()}
    toy.assert_close(toy.weights(tmp_path, 6), weights, 1e-5)
    loss, logits = formula(weights)
    np.testing.assert_allclose(pipelined.predict(IDS[:5]), logits[:5], 0, 1e-5)
    assert pipelined.eval(IDS, LABELS)["loss"] == pytest.approx(float(loss), abs=1e-5)


def test_a_list_takes_the_same_training_settings_as_a_transformer(data, tmp_path):
    settings = {"optimizer": "adamw", "learning_rate": 0.5, "save_every": 2, "log_every": 1}
    settings.update(schedule="linear", warmup_steps=2)
    dims = ["length"]
    PipelineModel(tmp_path / "list", tied(), token_losses, dims, dims, **settings).train(
        IDS, LABELS, 5
    )
    toy.model(tmp_path / "text", data, model_type="lm", **settings).train("toy", 5)
    rates = toy.logged(tmp_path / "list", "learning_rate")
    assert rates == toy.logged(tmp_path / "text", "learning_rate")
    assert rates[0] < max(rates) == 0.5 > rates[-1]
    assert toy.steps(tmp_path / "list") == [2, 4, 5]


@pytest.mark.quick
def test_a_list_from_gin():
    gin.parse_config(
        """
        TiedLayerSpec.key = 'table'
        TiedLayerSpec.cls = @Tables
        TiedLayerSpec.width = 6
        TiedLayerSpec.tied_weight_attr = 'word_table'
        logits/TiedLayerSpec.forward_fn = @to_logits
        PipelineModel.layers = [@TiedLayerSpec(), @mix, @join, @logits/TiedLayerSpec()]
        PipelineModel.loss_fn = @token_losses
        PipelineModel.input_dims = ['length']
        PipelineModel.label_dims = ['length']
        PipelineModel.pipeline_stages = 2
        PipelineModel.partition = 'type:Tables'
        """
    )
    stages = PipelineModel("unused").plan(IDS, LABELS)["stages"]
    assert [[layer["type"] for layer in stage["layers"]] for stage in stages] == [
        ["Tables", "mix", "join"],
        ["Tables"],
    ]
    assert [stage["parameters"] for stage in stages] == [60 + 24 + 6, 60]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": tied("weight")}, "tied_weight_attr='weight' of the tie 'table'.*word_table"),
        ({"layers": [Tables]}, "Each must be a LayerSpec"),
        ({"layers": [LayerSpec(Tables, 6), lambda x: None]}, "Layer 1, <lambda>, returned None"),
        (
            {"loss_fn": lambda *both: mtf.reduce_mean(token_losses(*both))},
            "still has the dimension 'batch'",
        ),
        ({"input_dims": []}, r"inputs have shape \(8, 4\)"),
        ({"microbatch": 2}, "Did you mean 'microbatches'"),
        ({"add_tokens": ["x"]}, "'add_tokens' is unknown"),
    ],
)
def test_mistakes_in_a_list(changes, message, tmp_path):
    given = {
        "layers": tied(),
        "loss_fn": token_losses,
        "input_dims": ["length"],
        "label_dims": ["length"],
    }
    with pytest.raises(UsageError, match=message):
        PipelineModel(tmp_path / "run", **{**given, **changes}).train(IDS, LABELS, 1)
    assert not (tmp_path / "run").exists()

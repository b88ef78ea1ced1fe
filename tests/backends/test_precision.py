"""The number formats of activations, weights and checkpoints."""

import gin
import numpy as np
import pytest
import toy
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model import MtfModel, TrainingError


def test_float16_skips_what_overflows_and_then_follows_float32(data, tmp_path, runtime):
    # With a small denominator, the gradients overflow at the first scale.
    bindings = ["Unitransformer.loss_denominator = 1"]
    options = {
        **toy.SGD,
        "learning_rate_schedule": 0.002,
        "model_type": "lm",
        "save_checkpoints_steps": 1,
    }
    model = toy.model(tmp_path, data, bindings, precision="float16", runtime=runtime, **options)
    model.train("toy", 12)
    skipped, scales = toy.logged(tmp_path, "skipped"), toy.logged(tmp_path, "loss_scale")
    first = skipped.index(False)
    assert first > 1
    assert scales[: first + 1] == [2.0**15 / 2**n for n in range(first + 1)]
    toy.assert_close(toy.weights(tmp_path, first), toy.weights(tmp_path, 1), 0)
    change = [toy.weights(tmp_path, first + 1)[n] - w for n, w in toy.weights(tmp_path, 1).items()]
    norm = np.sqrt(sum(np.sum(np.square(x)) for x in change)) / 0.002
    assert norm == pytest.approx(toy.logged(tmp_path, "gradient_norm")[first], rel=0.01)
    if runtime == "xla":
        exact = tmp_path / "float32"
        toy.model(exact, data, bindings, **{**options, "learning_rate_schedule": 0}).train(
            "toy", first + 1
        )
        assert norm == pytest.approx(toy.logged(exact, "gradient_norm")[first], rel=0.02)


def test_float16_warns_of_t5_and_stops_when_activations_overflow(data, tmp_path, notices):
    model = toy.model(tmp_path, data, layers={"init_stddev": 1000.0}, precision="float16")
    with pytest.raises(TrainingError, match="The loss is nan at step 1"):
        model.train("toy", 2)
    assert any("overflow in float16" in notice for notice in notices)


def test_weights_and_activations_have_dtypes_of_their_own(data):
    plans = [
        toy.steady_model("unused", data, weight_dtype=weights, precision=activations).plan()[
            "estimated_memory"
        ]
        for weights, activations in (
            ("float32", "float32"),
            ("bfloat16", "float32"),
            ("float32", "float16"),
        )
    ]
    assert plans[0]["weights"] == 2 * plans[1]["weights"] == plans[2]["weights"]
    assert plans[0]["activations"] == plans[1]["activations"] > plans[2]["activations"]


def test_sgd_trains_in_bfloat16(five_steps):
    narrow, wide = (five_steps("lm", [], **more) for more in ({"precision": "bfloat16"}, {}))
    np.testing.assert_allclose(toy.logged(narrow, "loss"), toy.logged(wide, "loss"), 0.02)
    assert np.abs(np.subtract(toy.logged(narrow, "loss"), toy.logged(wide, "loss"))).max() > 1e-4


@toy.estimator_if_long
def test_bfloat16_activations_keep_float32_weights(trained, runtime, tmp_path):
    MtfModel(tmp_path, runtime=runtime, precision="bfloat16").finetune("toy", 2, trained())
    assert {value.dtype.name for value in toy.weights(tmp_path).values()} == {"float32"}
    wrong = toy.TARGETS[::-1]
    exact, rounded = (
        np.array(MtfModel(tmp_path, runtime=runtime, precision=p).score(toy.INPUTS, wrong)[0])
        for p in ("float32", "bfloat16")
    )
    assert 1e-3 < np.abs(exact - rounded).max() < 0.05 * np.abs(exact).max()


def test_checkpoints_are_bfloat16_when_asked(untrained, tmp_path):
    MtfModel(tmp_path, checkpoint_dtype="bfloat16").import_pretrained(untrained)
    for name, value in toy.weights(untrained).items():
        np.testing.assert_array_equal(toy.weights(tmp_path)[name], value.astype("bfloat16"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_config_tells_t5_the_format_that_it_must_restore(dtype, untrained, tmp_path):
    MtfModel(tmp_path, checkpoint_dtype=dtype).import_pretrained(untrained)
    for directory, saved in ((tmp_path, dtype), (untrained, "float32")):
        gin.parse_config_file(str(directory / "operative_config.gin"))
        assert mtf_utils.get_variable_dtype().master_dtype.name == saved
        gin.clear_config()


def test_a_run_does_not_inherit_the_format_of_the_checkpoints_before_it(untrained, tmp_path):
    MtfModel(tmp_path, checkpoint_dtype="bfloat16").import_pretrained(untrained)
    MtfModel(tmp_path, batch_size=4).train("toy", 1)
    assert {value.dtype.name for value in toy.weights(tmp_path).values()} == {"float32"}
    assert "master_dtype = 'float32'" in (tmp_path / "operative_config.gin").read_text()


def rounded(values):
    return {name: value.astype("bfloat16").astype("float32") for name, value in values.items()}


@toy.estimator_if_long
def test_bfloat16_weights_take_a_float32_step_and_round_it(untrained, runtime, tmp_path):
    start, wide, narrow = (tmp_path / name for name in ("start", "wide", "narrow"))
    MtfModel(start, checkpoint_dtype="bfloat16").import_pretrained(untrained)
    options = {**toy.SGD, "learning_rate_schedule": 0.05, "runtime": runtime}
    MtfModel(wide, **{**options, "runtime": "xla"}).finetune("toy", 1, start)
    MtfModel(narrow, weight_dtype="bfloat16", **options).finetune("toy", 1, untrained)

    assert toy.logged(narrow, "loss") == pytest.approx(toy.logged(wide, "loss"), abs=1e-5)
    before, exact, actual = rounded(toy.weights(untrained)), toy.weights(wide), toy.weights(narrow)
    toy.assert_close(actual, rounded(actual), 0)
    for name, value in exact.items():
        # bfloat16 has 8 bits. The gradient, the update and the new weight may each be rounded.
        allowed = 2.0**-8 * (np.abs(value) + 3 * np.abs(value - before[name]).max())
        assert (np.abs(actual[name] - value) <= allowed).all(), name
    table = "shared/embedding"
    lost = (actual[table] == before[table]) & (exact[table] != before[table])
    assert lost.any()
    assert (actual[table] != before[table]).any()


def test_bfloat16_weights_score_as_the_rounded_checkpoint_does(trained, tmp_path):
    MtfModel(tmp_path, checkpoint_dtype="bfloat16").import_pretrained(trained())
    narrow, expected, wide = (
        np.array(model.score(toy.INPUTS, toy.TARGETS[::-1])[0])
        for model in (
            MtfModel(trained(), weight_dtype="bfloat16"),
            MtfModel(tmp_path),
            MtfModel(trained()),
        )
    )
    np.testing.assert_allclose(narrow, expected, 0, 1e-4)
    assert np.abs(narrow - wide).max() > 1e-3

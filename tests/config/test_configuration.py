"""Presets, the rank of settings, and that models keep their gin bindings apart."""

import gin
import pytest
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.config import selectors


def d_model(directory):
    return toy.weights(directory)["shared/embedding"].shape[1]


@pytest.mark.quick
def test_settings_rank_as_documented(untrained, tmp_path):
    file = tmp_path / "mine.gin"
    file.write_text("utils.run.batch_size = 5\n")
    layers = {"gin_file": file, "extra_gin_bindings": ["MtfModel.batch_size = 6"], "batch_size": 7}
    given = {}
    assert MtfModel(tmp_path / "empty").batch_size == 1
    assert MtfModel(untrained).batch_size == 4
    for expected, (name, value) in enumerate(layers.items(), 5):
        given[name] = value
        assert MtfModel(untrained, **given).batch_size == expected


ON_A_GPU = "run.mesh_devices = ['gpu:0']\nrun.mesh_shape = 'model:1,batch:1'"
ON_A_POD = """run.tpu = 'theirs'
tpu_mesh_shape.tpu_topology = '16x32'
tpu_mesh_shape.model_parallelism = 32"""
V3_8 = {"tpu_topology": "v3-8"}


@pytest.mark.parametrize(
    ("recorded", "given", "platform", "mesh"),
    [
        (ON_A_GPU, V3_8, "tpu", "model:8"),
        (ON_A_GPU, {"extra_gin_bindings": "MtfModel.tpu_topology = 'v3-8'"}, "tpu", "model:8"),
        (ON_A_POD, V3_8, "tpu", "model:8"),
        (ON_A_POD, {"mesh_shape": "batch:2"}, "cpu", "batch:2"),
        (ON_A_POD, {"model_parallelism": 8}, "tpu", "batch:128,model:8"),
        ("tpu_mesh_shape.model_parallelism = 2", V3_8, "tpu", "batch:4,model:2"),
        ("run.mesh_shape = 'model:2'", {"mesh_devices": ["cpu:0", "cpu:1"]}, "cpu", "model:2"),
    ],
)
def test_given_hardware_replaces_what_a_config_recorded(recorded, given, platform, mesh, tmp_path):
    file = tmp_path / "recorded.gin"
    file.write_text(f"{recorded}\nnum_layers = 1\nnum_heads = 8")
    estimate_run = MtfModel(tmp_path / "run", gin_file=["t5.1.0.tiny", file], **given).plan()
    axes = ",".join(f"{name}:{size}" for name, size in estimate_run["mesh_shape"].items())
    assert (estimate_run["platform"], axes) == (platform, mesh)


def test_an_unscoped_override_reaches_what_an_operative_config_scopes(untrained, tmp_path):
    assert "decoder/SelfAttention.dropout_rate" in (untrained / "operative_config.gin").read_text()
    model = MtfModel(tmp_path, extra_gin_bindings=["SelfAttention.dropout_rate = 0.25"])
    model.finetune("toy", 0, untrained)
    gin.parse_config_file(str(tmp_path / "operative_config.gin"))
    assert gin.query_parameter("decoder/SelfAttention.dropout_rate") == 0.25


def test_two_models_do_not_disturb_each_other_or_gin(data, trained, tmp_path):
    models = []
    for width in (16, 48):
        gin.parse_config_file("t5.1.0.tiny.gin")
        gin.parse_config(f"d_model = {width}")
        models.append(MtfModel(tmp_path / str(width), vocabulary=data / "words.model"))
    gin.finalize()
    before = gin.config_str()
    for model in models:
        model.train("toy", 0)
    assert [d_model(model.model_dir) for model in models] == [16, 48]
    # What the script left in gin does not change a saved model's architecture either.
    assert MtfModel(trained()).score(["red"], ["rot"])[0][0] > -1
    assert gin.config_str() == before
    assert gin.config_is_locked()


def test_bindings_made_after_the_constructor_apply_to_the_newest_model(data, tmp_path):
    model = MtfModel(tmp_path, vocabulary=data / "words.model")
    gin.parse_config_file("models/t5.1.1.tiny.gin")
    model.train("toy", 0)
    assert d_model(tmp_path) == 32


def test_with_no_preset_and_no_pretrained_model_the_error_lists_the_presets(data, tmp_path):
    with pytest.raises(UsageError, match=r"lm\.base\.gin.*t5\.1\.0\.11B\.gin.*t5\.1\.1\.xxl\.gin"):
        MtfModel(tmp_path / "run", extra_gin_bindings=["dropout_rate = 0"]).train("toy", 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("preset", ["gin/t5.1.0.tiny.gin", "models/t5.1.1.tiny.gin", "lm.tiny"])
def test_a_preset_needs_nothing_else(preset, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MtfModel("run", gin_file=preset).train("toy", 0)
    stacks = {name.partition("/")[0] for name in toy.weights("run")}
    assert stacks == ({"transformer"} if preset == "lm.tiny" else {"shared", "encoder", "decoder"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gin_file": "t5.1.1.smal.gin"}, r"Did you mean 't5\.1\.1\.small\.gin'"),
        ({"extra_gin_bindings": ["SelfAtention.num_heads = 2"]}, r"Did you mean 'SelfAttention'"),
        ({"extra_gin_bindings": ["SelfAttention.num_head = 2"]}, r"Did you mean 'num_heads'"),
        ({"extra_gin_bindings": ["run.optimizer = @Adafactor"]}, r"'AdafactorOptimizer'"),
        ({"extra_gin_bindings": ["d_model 5"]}, r"is not valid gin: 'd_model 5'"),
        ({"extra_gin_bindings": ["import no_such_module"]}, r"imports no_such_module, which fails"),
    ],
)
@pytest.mark.quick
def test_a_gin_mistake_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        MtfModel("unused", **options)


def test_an_override_that_nothing_reads_is_reported(data, tmp_path, notices):
    bindings = [
        "dropout_rat = 0.5",
        "LocalSelfAttention.radius = 3",
        "DenseReluDense.use_bias = True",
    ]
    toy.model(tmp_path, data, bindings).train("toy", 0)
    assert [line for line in notices if "not used" in line] == [
        "The gin binding dropout_rat was not used. Did you mean 'dropout_rate'?",
        "The gin binding LocalSelfAttention.radius was not used.",
    ]


def test_a_directorys_config_imports_nothing_and_gives_no_hardware(
    copy_of_trained, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = copy_of_trained / "operative_config.gin"
    extra = "import planted\nMtfModel.tpu = 'theirs'\nrun.mesh_shape = 'model:8'\nGone.size = 3\n"
    config.write_text(config.read_text() + extra)
    assert MtfModel(copy_of_trained).mesh_shape.size == 1

    config.write_text(config.read_text() + "SelfAttention.retired_trick = True\n")
    with pytest.raises(UsageError, match=r"SelfAttention has no parameter 'retired_trick'"):
        MtfModel(copy_of_trained)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [("bitransformer", "Bitransformer.decode"), ("lm", "Unitransformer.sample_autoregressive")],
)
def test_gin_gives_the_decoding_defaults(model_type, method, trained):
    model = MtfModel(trained(model_type), extra_gin_bindings=f"{method}.temperature = 9.0")
    from_gin, as_given, cooler = (
        model.generate(toy.INPUTS, temperature=given, seed=1) for given in (None, 9.0, 0.1)
    )
    assert from_gin == as_given != cooler


def test_every_configurable_that_is_treated_specially_exists():
    names = [v for k, v in vars(selectors).items() if k.isupper() and k[0] != "_"]
    for name in filter(lambda value: isinstance(value, str), names):
        assert gin.get_configurable(name)

"""Each option of `Layers` computes its formula: packed, whole and split, and in decoding."""

import jax
import mesh_tensorflow as mtf
import numpy as np
import pytest
import seqio
import tensorflow as tf
import toy
from formulas import Formulas

from mtf_model import MtfModel, UsageError

TOKENS, SEPARATOR, LENGTH, RATE = 40, 7, 36, 0.25
IDS = seqio.PassThroughVocabulary(TOKENS, eos_id=1)
SIZES = ["num_layers = 2", "num_heads = 4", "d_kv = 8", "d_ff = 64", "dropout_rate = 0.0"]


def text(length, seed):
    ids = np.random.default_rng([length, seed]).integers(2, TOKENS, length - 1)
    ids[[2, 5, 6]] = SEPARATOR
    return [*ids.tolist(), 1]


# Two fit in a row, at offsets that no block or window divides. So a batch of 2 is one epoch.
EXAMPLES = [
    (text(n + 1, seed), text(n, seed + 1)) for n, seed in ((21, 0), (11, 0), (11, 2), (21, 2))
]

GPT2 = {
    **{"norm": "layer", "positions": "learned", "start_token": 1, "loss": "masked_mean"},
    **{"scale_tied_logits": False, "mask_padded_vocabulary": True},
    **{"gelu": True, "scaled_queries": True, "z_loss": 0},
}
SPARSE = {"sparse_window": 4, "sparse_first_tokens": 3}
# The preset, the bindings, `Layers`, and what the formulas need to know of the first two.
MODELS = {
    "gpt2": (
        "gpt2.tiny",
        ["Unitransformer.label_smoothing = 0.1", "Layers.init_stddev = 0.2"],
        {"token_types": 3, "token_type_separator": SEPARATOR, "layer_scale": 0.5},
        {**GPT2, "smoothing": 0.1},
    ),
    "flash": (
        "t5.1.0.tiny",
        [
            "Unitransformer.shared_embedding_and_softmax_weights = False",
            "SelfAttention.combine_dims = False",
        ],
        {"norm": "scale", "attention": "flash", "attention_block": 8, "gather_logits": True},
        {},
    ),
    "rotary": (
        "lm.tiny",
        [],
        {
            **{"norm": "rms", "positions": "rotary", "rotary_base": 50.0, "attention_bias": True},
            **{"sparse_attention": "interspersed", **SPARSE, "attention": "chunked"},
            **{"attention_block": 8, "chunked_feed_forward": True, "feed_forward_chunk": 16},
        },
        {},
    ),
    "sparse": (
        "t5.1.0.tiny",
        [],
        {
            "norm": "fused_layer",
            "norm_epsilon": 0.01,
            "positions": "relative",
            "sparse_attention": "all",
            **SPARSE,
        },
        {},
    ),
    "bare": (
        "lm.tiny",
        [],
        {"norm": "layer", "norm_scale": False, "norm_bias": False, "positions": "none"},
        {},
    ),
}


def is_lm(name):
    return not MODELS[name][0].startswith("t5")


def task(name):
    sides = ["targets"] if is_lm(name) else ["inputs", "targets"]

    def examples(split, shuffle_files):
        rows = [{"inputs": inputs, "targets": targets} for inputs, targets in EXAMPLES]
        return tf.data.Dataset.from_generator(
            lambda: ({side: row[side] for side in sides} for row in rows),
            output_signature=dict.fromkeys(sides, tf.TensorSpec([None], tf.int32)),
        )

    source = seqio.FunctionDataSource(examples, ["train"])
    return seqio.Task("ids", source, dict.fromkeys(sides, seqio.Feature(IDS)))


def model(path, name, bindings=(), layers=None, **options):
    preset, own_bindings, own_layers, _ = MODELS[name]
    defaults = {
        "gin_file": preset,
        "extra_gin_bindings": [
            *SIZES,
            *own_bindings,
            "mesh_train_dataset_fn.shuffle = False",
            *bindings,
        ],
        "layers": {**own_layers, **(layers or {})},
        "optimizer": mtf.optimize.SgdOptimizer,
        "learning_rate_schedule": RATE,
        "batch_size": 2,
        "sequence_length": LENGTH,
        "save_checkpoints_steps": 1,
        "log_every": 1,
    }
    return MtfModel(path, **{**defaults, **options})


def formulas(name, weights):
    return Formulas(weights, TOKENS, **MODELS[name][2], **MODELS[name][3])


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    """The first step moves biases and scales off the values that would hide a fault."""
    runs = {}

    def run(name, **options):
        key = repr((name, options))
        if key not in runs:
            runs[key] = tmp_path_factory.mktemp(name)
            model(runs[key], name, **options).train(task(name), 2)
        return runs[key]

    return run


@pytest.fixture(scope="module")
def by_formula(two_steps):
    """Returns the weights after step 1 on one device, and the objective and gradient there."""
    found = {}

    def of(name):
        def objective(weights):
            total = 0
            for of_one_length in (EXAMPLES[::3], EXAMPLES[1:3]):
                inputs, targets = map(np.array, zip(*of_one_length, strict=True))
                each = jax.vmap(formulas(name, weights).summed_objective)
                total += each(None if is_lm(name) else inputs, targets).sum()
            is_mean = MODELS[name][3].get("loss") == "masked_mean"
            return total / (sum(len(t) for _, t in EXAMPLES) if is_mean else 2 * LENGTH)

        if name not in found:
            weights = {k: v.astype(float) for k, v in toy.weights(two_steps(name), 1).items()}
            with jax.enable_x64():
                found[name] = (
                    weights,
                    *jax.device_get(jax.jit(jax.value_and_grad(objective))(weights)),
                )
        return found[name]

    return of


SPLIT = {"mesh_shape": "batch:2,model:2"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        *(toy.long(name, SPLIT) for name in ("flash", "rotary", "sparse", "bare")),
        *(
            toy.long(name, {**SPLIT, "runtime": "estimator"})
            for name in ("gpt2", "flash", "sparse")
        ),
        ("gpt2", {"mesh_shape": "model:2", "microbatches": 2}),
        toy.long("rotary", {**SPLIT, "runtime": "estimator"}),
    ],
    ids=str,
)
def test_the_objective_and_its_gradient_are_the_formulas(name, options, two_steps, by_formula):
    run, (weights, objective, gradients) = two_steps(name, **options), by_formula(name)
    assert toy.logged(run, "examples") == [4, 8]
    assert toy.logged(run, "objective")[1] == pytest.approx(objective, abs=1e-5)
    before, after = toy.weights(run, 1), toy.weights(run, 2)
    assert before.keys() == weights.keys()
    for key, expected in gradients.items():
        # A gradient read off float32 weights is known only to their last place.
        allowed = 1e-4 * toy.rms(expected) + np.spacing(np.abs(before[key]).max() + 0.1) / RATE
        np.testing.assert_allclose(
            (before[key] - after[key]) / RATE, expected, 0, allowed, err_msg=key
        )


@pytest.mark.parametrize("name", MODELS)
def test_cached_decoding_is_a_full_pass(name, two_steps):
    run = two_steps(name)
    loaded = MtfModel(run, sequence_length={"inputs": 22, "targets": 14})
    prompts = [inputs[:-1] for inputs, _ in EXAMPLES[:2]]
    # Beam search's scores are the sums of what the cache gave at each position.
    found = loaded.generate(prompts, beam_size=4, n_best=4, alpha=3.0)
    for prompt, hypotheses in zip(prompts, found, strict=True):
        longest = max(hypotheses, key=lambda hypothesis: len(hypothesis.text))
        output = [*longest.text, 1][:14]
        inputs, whole = (None, prompt + output) if is_lm(name) else ([*prompt, 1], output)
        log_probs = in_full(name, toy.weights(run), inputs, whole)
        assert len(output) > 4
        assert longest.score == pytest.approx(log_probs[-len(output) :].sum(), abs=1e-3)


def in_full(name, weights, inputs, targets):
    logits = jax.jit(lambda w: formulas(name, w).logits(inputs, targets))(weights)
    return np.array(jax.nn.log_softmax(logits))[np.arange(len(targets)), targets]


def test_an_encoder_alone_gives_its_hidden_states(two_steps):
    run = two_steps("sparse")
    states = MtfModel(run).encode([inputs[:-1] for inputs, _ in EXAMPLES[:2]])
    for (inputs, _), hidden in zip(EXAMPLES, states, strict=False):
        expected = jax.jit(lambda w, ids=inputs: formulas("sparse", w).stack("encoder", ids))
        np.testing.assert_allclose(hidden, expected(toy.weights(run)), 0, 1e-4)
    with pytest.raises(UsageError, match="encode needs an encoder"):
        MtfModel(two_steps("bare")).encode([[3]])


def test_first_values(tmp_path):
    bindings = ["num_layers = 8", "d_model = 64", "Layers.init_stddev = 0.1"]
    model(tmp_path, "gpt2", bindings).train(task("gpt2"), 0)
    for name, value in toy.weights(tmp_path).items():
        if name.endswith(("bias", "scale")):
            expected = 0.5 if "layer_scale" in name else name.endswith("scale")
            assert (value == expected).all(), name
        else:
            expected = 0.1 / np.sqrt(2 * 8) if name.endswith(("/o", "wo/kernel")) else 0.1
            assert toy.rms(value) == pytest.approx(expected, rel=4 / np.sqrt(value.size)), name


def test_a_masked_vocabulary_is_padded_to_divide_any_mesh(tmp_path):
    sizes = ["num_heads = 3", "d_ff = 48", "num_layers = 1"]
    model(tmp_path, "gpt2", sizes).train(task("gpt2"), 0)
    split = MtfModel(tmp_path, mesh_shape="model:3")
    assert split.plan()["weights"]["transformer/embedding"]["shape"]["vocab"] == 129
    texts = [targets for _, targets in EXAMPLES]
    np.testing.assert_allclose(
        *(m.score(targets=texts)[0] for m in (split, MtfModel(tmp_path))), 0, 1e-4
    )


@pytest.mark.parametrize(
    ("layers", "bindings", "options", "message"),
    [
        (
            {"norm": "batch"},
            [],
            {},
            "Layers.norm='batch' is unknown. Use one of: layer, fused_layer",
        ),
        ({"recompue": "full"}, [], {}, "Did you mean 'recompute'"),
        ({"drop_path": 1.0}, [], {}, "drop_path=1.0 must be a probability"),
        (
            {"sparse_window": 8},
            [],
            {},
            "sparse_window=8 would have no effect. Set sparse_attention",
        ),
        ({"norm": "mixed_fused_layer"}, [], {}, "needs both a scale and a bias"),
        (
            {"recompute": "minimal_offloaded"},
            [],
            {"runtime": "estimator"},
            "'minimal_offloaded' needs the xla runtime",
        ),
        (
            {"attention": "flash"},
            ["SelfAttention.z_loss_coeff = 0.1"],
            {},
            "'flash' cannot apply.*z_loss_coeff",
        ),
        (
            {"recompute": "full"},
            ["LayerStack.recompute_grads = True"],
            {},
            "without its own recompute_grads",
        ),
        ({"loss": "masked_mean"}, ["Unitransformer.loss_denominator = 9"], {}, "loss_denominator"),
    ],
)
def test_what_cannot_be_honoured_is_refused(layers, bindings, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        model(tmp_path / "run", "bare", bindings, layers, **options).train(task("bare"), 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": {"positions": "rotary"}}, "Layers.positions = 'rotary', in place of 'none'"),
        ({"bindings": ["DenseReluDense.activation = 'gelu'"]}, "'gelu', in place of 'relu'"),
    ],
)
def test_a_run_does_not_resume_with_other_formulas_for_its_weights(change, message, two_steps):
    with pytest.raises(UsageError, match=message):
        model(two_steps("bare"), "bare", **change).train(task("bare"), 3)

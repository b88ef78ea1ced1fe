"""A user's `loss_fn`, against its formula in JAX."""

import gin
import jax
import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy
from mesh_tensorflow.transformer import transformer

from mtf_model import MtfModel, UsageError, register_task

RATE, PENALTY = 0.5, 0.01
# With its end token, each text needs a row of its own. Their lengths differ, as microbatches' do.
TEXTS = ["ab", "cabb", "bca", "aacb"]


@gin.configurable
def focal_loss(batch, gamma=2):
    output = batch.forward()
    likelihood = mtf.exp(-output.nats)
    focus = mtf.exp(mtf.log(1 - likelihood + (1 - output.weights)) * gamma)
    return {
        "objective": output.token_mean(focus * output.nats),
        "likelihood": output.token_mean(likelihood),
    }


@gin.configurable
class Penalized(transformer.TransformerLayer):
    """Adds a learned vector to each position, and its squared norm to the auxiliary losses."""

    def call(self, context, x, losses=None):
        offset = mtf.get_variable(x.mesh, "offset", [context.model.model_dim])
        if context.losses is not None:
            share = PENALTY / context.num_microbatches
            context.losses.append(mtf.reduce_sum(mtf.square(offset)) * share)
        return mtf.broadcast(offset, x.shape)


BIGRAM = [
    "num_layers = 2",
    "dropout_rate = 0.0",
    "make_layer_stack.layers = [@Penalized]",
    "LayerStack.sublayers_per_layer = [@sublayer_call_layer, @sublayer_residual]",
    "LayerStack.sublayers_final = []",
    "Unitransformer.shared_embedding_and_softmax_weights = False",
]


def bigram_model(path, bindings=(), **options):
    """Returns a language model whose logits depend only on the token before."""
    defaults = {**toy.SGD, "learning_rate_schedule": RATE, "batch_size": 4, "log_every": 1}
    return MtfModel(
        path,
        gin_file="lm.tiny",
        extra_gin_bindings=[*BIGRAM, *bindings],
        vocabulary="bytes",
        sequence_length=5,
        **{**defaults, **options},
    )


@pytest.fixture(scope="module")
def task(tmp_path_factory):

    path = tmp_path_factory.mktemp("texts") / "texts.txt"
    path.write_text("".join(f"{text}\n" for text in TEXTS))
    return register_task("bigrams", train=path).name


def formula(weights, gamma):
    """Returns the focal loss with the penalty; then the mean nats and the mean likelihood."""
    rows = [[0, *(byte + 3 for byte in text.encode()), 1] for text in TEXTS]
    before, after = (np.concatenate([row[part] for row in rows]) for part in np.s_[:-1, 1:])
    offsets = [value for name, value in weights.items() if name.endswith("/offset")]
    hidden = weights["transformer/embedding"][before] + sum(offsets)
    log_probs = jax.nn.log_softmax(hidden @ weights["transformer/logits/kernel"])
    nats = -log_probs[np.arange(len(after)), after]
    likelihood = jax.numpy.exp(-nats)
    penalty = PENALTY * sum((offset**2).sum() for offset in offsets)
    return ((1 - likelihood) ** gamma * nats).mean() + penalty, (nats.mean(), likelihood.mean())


def assert_one_step_follows_the_formula(path, gamma, step=1):
    start = toy.weights(path, step - 1)
    (objective, metrics), gradients = jax.value_and_grad(formula, has_aux=True)(start, gamma)
    logged = [toy.logged(path, n)[-1] for n in ("objective", "loss", "objective/likelihood")]
    np.testing.assert_allclose(logged, [objective, *metrics], 1e-5)
    expected = {name: np.array(start[name] - RATE * gradients[name]) for name in start}
    toy.assert_close(toy.weights(path, step), expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"runtime": "estimator", "microbatches": 2},
        {"mesh_shape": "model:2", "microbatches": 2},
        {"pipeline_stages": 2, "microbatches": 2},
    ],
    ids=str,
)
def test_a_users_objective_gives_its_formulas_loss_metrics_and_gradients(options, task, tmp_path):
    model = bigram_model(tmp_path, loss_fn=focal_loss, **options)
    for steps in (0, 1):
        model.train(task, steps)
    assert_one_step_follows_the_formula(tmp_path, gamma=2)


def test_a_resumed_run_remembers_its_objective_and_a_new_run_does_not(task, tmp_path):
    bigram_model(
        tmp_path / "run", ["MtfModel.loss_fn = @focal_loss", "focal_loss.gamma = 3"]
    ).train(task, 0)
    MtfModel(tmp_path / "run", log_every=1, optimizer=toy.SGD["optimizer"]).train(task, 1)
    assert_one_step_follows_the_formula(tmp_path / "run", gamma=3)
    MtfModel(tmp_path / "next", batch_size=4).finetune(task, 0, tmp_path / "run")
    assert "MtfModel" in (tmp_path / "run" / "operative_config.gin").read_text()
    assert "MtfModel" not in (tmp_path / "next" / "operative_config.gin").read_text()


def test_a_run_does_not_resume_without_the_objective_that_it_could_not_save(task, tmp_path):
    bigram_model(tmp_path, loss_fn=two_passes).train(task, 0)
    with pytest.raises(UsageError, match="was trained with loss_fn=two_passes"):
        bigram_model(tmp_path).train(task, 1)


def two_passes(batch):
    """The mean nats, from one pass for the rows that start with "a" and one for the rest."""

    def share(of_a):
        def only_those_rows(features):
            targets = features["targets"]
            first = mtf.gather(targets, 0, targets.shape.dims[-1])
            is_wanted = mtf.equal(mtf.to_int32(mtf.equal(first, ord("a") + 3)), of_a)
            return {**features, "targets": targets * mtf.to_int32(is_wanted)}

        return batch.forward(only_those_rows)

    passes = [share(0), share(1)]
    tokens = sum(output.tokens_in_batch for output in passes)
    return {
        "objective": sum(o.token_mean(o.nats) * o.tokens_in_batch for o in passes) / tokens,
        "tokens": tokens / batch.microbatches,
    }


def test_an_objective_may_run_the_model_on_two_sets_of_features(task, tmp_path):
    model = bigram_model(tmp_path, loss_fn=two_passes, microbatches=2)
    for steps in (0, 1):
        model.train(task, steps)
    with_penalty, (nats, _) = formula(toy.weights(tmp_path, 0), gamma=0)
    # Each pass adds the layers' auxiliary losses.
    assert toy.logged(tmp_path, "objective") == [
        pytest.approx(float(2 * with_penalty - nats), 1e-5)
    ]
    assert toy.logged(tmp_path, "objective/tokens") == [sum(len(text) + 1 for text in TEXTS)]


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (two_passes, {"pipeline_stages": 2}, "loss_fn runs the model twice, and pipeline_stages"),
        (lambda batch: batch.forward().nats, {}, "loss_fn returned .* Return a scalar"),
        (lambda batch: {"loss": batch.forward().cross_entropy}, {}, "under 'objective'"),
        (lambda batch: mtf.reduce_sum(batch.features["targets"]), {}, "never ran the model"),
    ],
)
def test_an_objective_that_cannot_work_is_refused(loss_fn, options, message, task, tmp_path):
    with pytest.raises(UsageError, match=message):
        bigram_model(tmp_path / "run", loss_fn=loss_fn, **options).train(task, 1)
    assert not toy.steps(tmp_path / "run")

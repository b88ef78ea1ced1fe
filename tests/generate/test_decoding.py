"""Greedy decoding, beam search and sampling, checked against scores from a full forward pass."""

import collections
import itertools
import math
import shutil

import mesh_tensorflow as mtf
import numpy as np
import pytest
import scipy.stats
import seqio
import toy

from mtf_model import MtfModel, UsageError

IDS = seqio.PassThroughVocabulary(6, eos_id=1)


@pytest.mark.parametrize(
    ("model_type", "runtime"),
    [
        *itertools.product(["bitransformer", "lm"], ["xla", "estimator"]),
        ("delimited_lm", "xla"),
        ("aligned", "xla"),
        toy.long("delimited_lm", "estimator"),
        toy.long("aligned", "estimator"),
    ],
)
def test_every_model_type_evaluates_predicts_and_scores(model_type, trained, runtime, tmp_path):
    model = MtfModel(trained(model_type), runtime=runtime, batch_size=24)
    outputs = model.generate(toy.INPUTS)
    right = sum(output == target for output, target in zip(outputs, toy.TARGETS, strict=True))
    assert right >= 12
    # The loss is near 0, so it equals score's this closely only in rows of the same length.
    metrics = model.eval("toy", summary_dir=tmp_path, compute_sequence_length=False)
    assert metrics["accuracy"] == pytest.approx(100 * right / 24)
    assert (tmp_path / "toy_400_predictions").read_text().splitlines() == outputs

    scores, texts = model.score(mixture_or_task_name="toy")
    tokens = sum(len(target.split()) + 1 for target in toy.TARGETS)
    assert texts == toy.TARGETS
    assert metrics["loss"] == pytest.approx(-sum(scores) / tokens)
    assert sum(scores) > sum(model.score(toy.INPUTS, toy.TARGETS[::-1])[0]) + 50


@pytest.fixture(scope="module")
def few_tokens(tmp_path_factory):
    """An untrained model with six tokens, few enough to list every short output."""

    def dataset(split, shuffle_files):
        return toy.tf.data.Dataset.from_tensors({"inputs": [2, 3, 1], "targets": [4, 1]})

    features = {side: seqio.Feature(IDS) for side in ("inputs", "targets")}
    task = seqio.Task("ids", seqio.FunctionDataSource(dataset, ["train"]), features)
    folder = tmp_path_factory.mktemp("few_tokens")
    bindings = ["Unitransformer.vocab_divisor = 1"]
    toy.model(folder, folder, bindings, vocabulary=IDS, seed=3).train(task, 0)
    return folder


def next_token_probabilities(directory, inputs, prefixes):
    """Returns the model's distribution after each prefix, from logits of a whole forward pass."""

    def log_probability_of_last(model, features, variable_dtype):
        targets = features["targets"]
        logits, _ = model.call_simple(features["inputs"], targets, False, "eval", variable_dtype,
                                      decoder_sequence_id=mtf.ones_like(targets))  # fmt: skip
        length, vocab = logits.shape.dims[-2:]
        each = mtf.gather(mtf.log_softmax(logits, vocab), targets, vocab, targets.shape)
        return mtf.gather(each, len(prefixes[0]), length)

    targets = [[*prefix, token] for prefix in prefixes for token in range(6)]
    model = MtfModel(directory, predict_fn=log_probability_of_last, batch_size=len(targets))
    return np.exp(model.score([inputs], targets)[0]).reshape(len(prefixes), 6)


@pytest.fixture(scope="module")
def first_two(few_tokens):
    directory = few_tokens
    (first,) = next_token_probabilities(directory, [2, 5], [[]])
    return first, next_token_probabilities(directory, [2, 5], [[token] for token in range(6)])


def restricted(probabilities, temperature, top_k=6, top_p=1.0, min_p=0.0):
    weights = probabilities.astype(float) ** (1 / temperature)
    order = np.argsort(-weights)[:top_k]
    shares = weights[order] / weights[order].sum()
    kept = order[np.cumsum(shares) - shares < top_p]
    kept = kept[weights[kept] >= min_p * weights.max()]
    return np.isin(np.arange(6), kept) * weights / weights[kept].sum()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 1.7, "top_k": 4, "top_p": 0.8},
        {"temperature": 1.7, "top_p": 0.95, "min_p": 0.1},
    ],
    ids=["plain", "restricted", "min_p"],
)
def test_the_first_two_sampled_tokens_follow_the_model(options, few_tokens, first_two, runtime):
    lengths = {"inputs": 4, "targets": 2}
    model = MtfModel(few_tokens, runtime=runtime, batch_size=1000, sequence_length=lengths)
    samples = model.generate([[2, 5]] * 6000, seed=11, **options)

    first, second = first_two
    expected = collections.Counter()
    for a, b in itertools.product(range(6), repeat=2):
        # An output stops before an end-of-sequence token, or else sheds its trailing padding.
        seen = () if a == 1 else (a,) if b == 1 else tuple(np.trim_zeros([a, b], "b"))
        expected[seen] += restricted(first, **options)[a] * restricted(second[a], **options)[b]
    possible = [output for output, share in expected.items() if share > 0]
    counts = collections.Counter(map(tuple, samples))
    assert set(counts) <= set(possible)
    assert {output for output in possible if 6000 * expected[output] > 10} <= set(counts)
    assert len(counts) > 4
    shares = np.array([expected[output] for output in possible])
    assert scipy.stats.chisquare([counts[o] for o in possible], 6000 * shares).pvalue > 0.001


def test_a_sample_depends_on_its_seed_and_place_and_not_on_batch_or_runtime(untrained):
    def sample(model, count=24, seed=5):
        return model.generate(toy.INPUTS[:count], temperature=1.0, seed=seed)

    model = MtfModel(untrained, batch_size=8)
    samples = sample(model)
    assert sample(model, 3) == samples[:3]
    assert sample(MtfModel(untrained, batch_size=5, runtime="estimator")) == samples
    assert sample(model, seed=6) != samples
    assert sample(model, seed=None) != sample(model, seed=None)


def test_beam_search_keeps_and_ranks_what_a_search_by_hand_does(few_tokens, first_two, runtime):
    first, second = (np.log(probabilities) for probabilities in first_two)
    live = sorted((a for a in range(6) if a != 1), key=lambda a: -first[a])[:3]
    pairs = sorted(((first[a] + second[a][b], a, b) for a in live for b in range(6)), reverse=True)
    ended = [(first[1], first[1]), *((s / (7 / 6) ** 0.8, s) for s, _, b in pairs[:6] if b == 1)]
    unended = [(s / (7 / 6) ** 0.8, s) for s, _, b in pairs[:6] if b != 1]
    expected = [*sorted(ended, reverse=True), *unended][:3]

    lengths = {"inputs": 4, "targets": 2}
    model = MtfModel(few_tokens, runtime=runtime, sequence_length=lengths)
    (found,) = model.generate([[2, 5]], beam_size=3, n_best=3, alpha=0.8)
    assert [h.score for h in found] == pytest.approx([score for _, score in expected], abs=1e-4)
    assert found[0].normalized_score == pytest.approx(expected[0][0], abs=1e-4)


def test_beam_search_continues_prompts_of_any_length(trained, runtime):
    model = MtfModel(trained("delimited_lm"), runtime=runtime, batch_size=24)
    found = model.generate(toy.INPUTS, beam_size=3, return_scores=True)
    scores, _ = model.score(toy.INPUTS, [best.text for best in found])
    np.testing.assert_allclose([best.score for best in found], scores, 0, 1e-4)
    assert sum(best.text == text for best, text in zip(found, toy.TARGETS, strict=True)) >= 12


def test_the_n_best_do_not_depend_on_the_batch(trained):
    together = MtfModel(trained(), batch_size=24).generate(toy.INPUTS, beam_size=4, n_best=4)
    alone = MtfModel(trained(), batch_size=1).generate(toy.INPUTS, beam_size=4, n_best=4)
    assert [[h.text for h in best] for best in alone] == [
        [h.text for h in best] for best in together
    ]
    assert {len({h.score for h in best}) for best in together} == {4}


def test_outputs_run_to_the_targets_length_and_are_counted_if_they_hit_it(few_tokens, notices):
    bindings = ["Unitransformer.sample_autoregressive.never_end = True"]
    lengths = {"inputs": 3, "targets": 200}
    model = MtfModel(few_tokens, sequence_length=lengths, extra_gin_bindings=bindings)
    outputs = model.generate([[2], [3]], temperature=1.0, top_k=3, seed=0)
    assert all(190 < len(output) <= 200 for output in outputs)
    assert any("2 of 2 outputs hit the limit of 200 tokens" in line for line in notices)


def test_predict_fn_decodes_and_is_built_once_for_many_calls(trained, runtime):
    shapes = []

    def echo(model, features, variable_dtype):
        shapes.append(features["inputs"].shape.to_integer_list)
        model.decode(features["inputs"], variable_dtype)
        return features["inputs"]

    model = MtfModel(trained(), runtime=runtime, predict_fn=echo, batch_size=3)
    assert model.generate(toy.INPUTS) == toy.INPUTS
    builds = len(shapes)
    assert model.generate("red fox") == "red fox"
    assert shapes == [[3, 12]] * builds
    with pytest.raises(UsageError, match="predict_fn does the decoding"):
        model.generate("red", beam_size=2)


@toy.estimator_if_long
def test_a_loaded_model_follows_new_checkpoints(untrained, trained, runtime, tmp_path):
    shutil.copytree(untrained, tmp_path, dirs_exist_ok=True)
    model = MtfModel(tmp_path, runtime=runtime)
    (before,), _ = model.score(["red"], ["rot"])
    for path in [*trained().glob("model.ckpt-*"), trained() / "checkpoint"]:
        shutil.copy(path, tmp_path)
    (after,), _ = model.score(["red"], ["rot"])
    assert before < math.log(0.01) < math.log(0.3) < after
    pairs = model.score(["red"], ["rot"], checkpoint_steps="all")
    assert [scores for scores, _ in pairs] == [[before], [after]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 2, "temperature": 1.0}, "Give one of them"),
        ({"beam_size": 2, "n_best": 3}, "n_best=3 is more than beam_size=2"),
        ({"top_p": 0.9, "beam_size": 2}, "beam_size=2 searches and top_p=0.9 samples"),
        ({"temperature": 1.0, "top_p": 1.5}, "at most 1"),
        ({"min_p": 1.5}, "min_p=1.5 must be from 0 to 1"),
        ({"min_p": 0.1, "beam_size": 2}, "beam_size=2 searches and min_p=0.1 samples"),
        ({"temperature": -1}, "temperature=-1 must be a number, 0 or more"),
        ({"checkpoint_step": "last"}, "must be a step"),
    ],
)
def test_bad_decoding_options(options, message, untrained):
    with pytest.raises(UsageError, match=message):
        MtfModel(untrained).generate("red", **options)


def test_random_numbers_in_a_graph_are_uniform_and_fresh_at_each_turn_of_a_loop(untrained):
    def draw_twice(model, features, variable_dtype):
        inputs = features["inputs"]
        model.call_simple(inputs, inputs, False, "eval", variable_dtype)

        def body(turn, ids):
            digits = mtf.random_uniform(ids.mesh, ids.shape, maxval=3, dtype=toy.tf.int32)
            return turn + 1, 3 * ids + digits

        start = [mtf.constant(inputs.mesh, 0, dtype=toy.tf.int32), mtf.zeros_like(inputs)]
        return 3 + mtf.while_loop(lambda turn, _: mtf.less(turn, 2), body, start)[1]

    model = MtfModel(untrained, predict_fn=draw_twice, batch_size=300)
    words = " ".join(model.generate(["red"] * 600, seed=1)).split()
    counts = collections.Counter(words)
    assert (len(counts), len(words)) == (9, 600 * 12)
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.001

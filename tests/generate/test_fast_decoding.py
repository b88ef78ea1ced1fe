"""What makes decoding quick changes no result: the cache, the batching, and an open model."""

import shutil

import gin
import mesh_tensorflow as mtf
import numpy as np
import pytest
import seqio
import toy

from mtf_model import MtfModel, UsageError


@gin.configurable
class RunningSum(mtf.transformer.transformer.TransformerLayer):
    """A layer with a state of its own, which has to follow the beams."""

    def call(self, context, x, losses=None):
        if context.mode == "incremental":
            total = context.get_states(1)[0] + x
            context.record_new_states([total])
            return total
        if context.mode == "first_part":
            context.record_new_states([mtf.reduce_sum(x, reduced_dim=context.length_dim)])
        return mtf.cumsum(x, context.length_dim)


ATTENTION = "@mesh_tensorflow.transformer.transformer_layers.SelfAttention"
STACKS = {
    "plain": ["num_layers = 2"],
    "mixed": [
        f"decoder/make_layer_stack.layers = [{ATTENTION}, @RunningSum, {ATTENTION},"
        " @mesh_tensorflow.transformer.transformer_layers.EncDecAttention]"
    ],
    "one_memory_head": ["SelfAttention.num_memory_heads = 1"],
    "shared_kv": ["SelfAttention.shared_kv = True"],
}
PROMPTS = [np.random.default_rng(n).integers(2, 40, 1 + n).tolist() for n in range(6)]


def untrained_on_ids(folder, size, bindings=()):
    ids = seqio.PassThroughVocabulary(size, eos_id=1)

    def dataset(split, shuffle_files):
        return toy.tf.data.Dataset.from_tensors({"inputs": [2, 3, 1], "targets": [4, 1]})

    features = {side: seqio.Feature(ids) for side in ("inputs", "targets")}
    task = seqio.Task("ids", seqio.FunctionDataSource(dataset, ["train"]), features)
    untied = "decoder/Unitransformer.shared_embedding_and_softmax_weights = False"
    options = {"vocabulary": ids, "batch_size": 6, "sequence_length": 8}
    toy.model(
        folder, folder, [untied, "Unitransformer.vocab_divisor = 1", *bindings], **options
    ).train(task, 0)
    return folder


@pytest.mark.parametrize(
    "stack", ["mixed", *map(toy.long, ("plain", "one_memory_head", "shared_kv"))]
)
@pytest.mark.parametrize("beam_size", [toy.long(1), 3])
def test_decoding_matches_mesh_tensorflows_own(stack, beam_size, tmp_path):
    def stock(model, features, variable_dtype):
        return model.decode(features["inputs"], variable_dtype, beam_size)

    # With this many tokens, the largest logits are found a block at a time.
    untrained_on_ids(tmp_path, 4096, STACKS[stack])
    exact = "beam_search.num_prefilter = None"
    reference = MtfModel(tmp_path, runtime="estimator", predict_fn=stock, extra_gin_bindings=exact)
    expected = reference.generate(PROMPTS)
    assert MtfModel(tmp_path).generate(PROMPTS, beam_size=beam_size) == expected
    assert len({token for output in expected for token in output}) > 12


@pytest.fixture(scope="module")
def often_ending(tmp_path_factory):
    return untrained_on_ids(tmp_path_factory.mktemp("often_ending"), 6)


def test_early_stopping_ends_when_no_live_beam_leads_whatever_the_batch(often_ending):
    prompts = [[2 + token % 4 for token in prompt] for prompt in PROMPTS]
    model = MtfModel(often_ending, sequence_length={"inputs": 8, "targets": 24})
    search = {"beam_size": 3, "alpha": 2.0, "return_scores": True}
    early = model.generate(prompts, early_stopping=True, **search)
    alone = [model.generate([prompt], early_stopping=True, **search)[0] for prompt in prompts]
    assert [best.text for best in alone] == [best.text for best in early]
    np.testing.assert_allclose(
        [best.score for best in alone], [best.score for best in early], 0, 1e-5
    )

    # So strong a reward for length means that going on does find better, for some.
    gains = [
        late.normalized_score - best.normalized_score
        for late, best in zip(model.generate(prompts, **search), early, strict=True)
    ]
    assert min(gains) > -1e-5
    assert max(gains) > 0.01


def test_early_stopping_from_the_command(trained, command, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(toy.INPUTS))
    predict = ("predict", "--model_dir", trained(), "--input_file", tmp_path / "in.txt")
    status, output, _ = command(*predict, "--beam_size", 3, "--early_stopping")
    assert (status, output.splitlines()) == (
        0,
        MtfModel(trained()).generate(toy.INPUTS, beam_size=3),
    )
    status, _, errors = command(*predict, "--early_stopping")
    assert status == 2
    assert "applies only to beam search" in errors
    with pytest.raises(UsageError, match="early_stopping='yes' must be True or False"):
        MtfModel(trained()).generate("red", beam_size=2, early_stopping="yes")


def test_many_inputs_in_several_shapes_get_what_one_batch_gives(often_ending):
    """The outputs are short, middling and long."""
    random = np.random.default_rng(0)
    prompts = [random.integers(2, 6, length).tolist() for length in [5] * 1000 + [25] * 20]
    options = {"temperature": 0.45, "seed": 1}
    lengths = {"inputs": 64, "targets": 80}
    outputs = MtfModel(often_ending, sequence_length=lengths).generate(prompts, **options)
    at_once = MtfModel(often_ending, sequence_length=lengths, batch_size=999)
    assert at_once.generate(prompts[:999], **options) == outputs[:999]
    assert set(np.digitize(list(map(len, outputs[:999])), [32, 48])) == {0, 1, 2}


def test_an_open_model_sees_new_settings_and_a_new_config(trained, tmp_path):
    shutil.copytree(trained(), tmp_path, dirs_exist_ok=True)
    model, longest = MtfModel(tmp_path), max(toy.INPUTS, key=len)
    words = model.generate(longest).split()
    assert len(words) == 3
    config = tmp_path / "operative_config.gin"
    config.write_text(
        f"{config.read_text()}\nutils.run.sequence_length = {{'inputs': 12, 'targets': 2}}\n"
    )
    assert model.generate(longest).split() == words[:2]
    model.sequence_length = toy.LENGTHS
    assert model.generate(longest).split() == words
    gin.bind_parameter("Bitransformer.decode.max_decode_length", 1)
    assert model.generate(longest).split() == words[:1]

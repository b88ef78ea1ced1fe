"""A checkpoint in slices is TensorFlow's own: each side reads what the other writes."""

import itertools
import struct

import ml_dtypes
import numpy as np
import pyarrow
import pytest
import tensorflow.compat.v1 as tf
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_model.architectures.protocol import InMemory
from mtf_model.checkpoint import huggingface, shards
from mtf_model.checkpoint.bundle import DamagedCheckpointError, checksum_of, read_bundle
from mtf_model.models import weights as initial_values
from mtf_model.models.program import VariableSpec
from mtf_model.models.weights import Part, fitted, in_memory, index_of, renamed

pytestmark = pytest.mark.quick

# A slice's key spells its start and length in one, two and three bytes.
SHAPES = [(), (7,), (6, 130), (3, 2, 5), (9000, 2)]


def grids(shape):
    """Draws the boxes of a grid over a shape."""
    cuts = (st.sets(st.integers(0, size), max_size=2) for size in shape)
    return st.tuples(*cuts).map(
        lambda drawn: list(
            itertools.product(
                *(itertools.pairwise(sorted({0, n, *c})) for n, c in zip(shape, drawn, strict=True))
            )
        )
    )


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.data(), st.integers(1, 4), st.sampled_from(["float32", "bfloat16"]))
def test_slices_from_any_hosts_read_back_whole_or_cut_another_way(
    tmp_path_factory, drawn, hosts, dtype
):
    generator = np.random.default_rng(0)
    arrays = {f"w{n}": np.float32(generator.normal(size=s)) for n, s in enumerate(SHAPES)}
    shapes = {name: array.shape for name, array in arrays.items()}

    def cut():
        return [Part(name, box) for name in arrays for box in drawn.draw(grids(shapes[name]))]

    prefix, parts, names = str(tmp_path_factory.mktemp("slices") / "model.ckpt-3"), cut(), []
    for host in range(hosts):
        own = [(part, arrays[part.name][index_of(part.box)]) for part in parts[host::hosts]]
        names += shards.write_shards(prefix, [own], shapes, dtype, None if host else 3)
    shards.join_shards(prefix, names)

    stored = {n: np.asarray(a, getattr(ml_dtypes, dtype, dtype)) for n, a in arrays.items()}
    theirs, ours = tf.train.NewCheckpointReader(prefix), read_bundle(prefix)
    assert ours.step == theirs.get_tensor("global_step") == 3
    assert ours.weights.shapes == shapes
    for name, value in stored.items():
        assert theirs.get_tensor(name).tobytes() == value.tobytes()
        assert ours.weights.read(name).tobytes() == value.tobytes()
    found = dict(ours.weights.parts(wanted := cut()))
    assert found.keys() == set(wanted)
    for part, value in found.items():
        np.testing.assert_array_equal(value, stored[part.name][index_of(part.box)], strict=True)


def save(prefix, *tensors):
    names, slices, values = zip(*tensors, strict=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=slices,
        tensors=[tf.constant(value) for value in values],
    )
    return str(prefix)


def test_a_partitioned_variable_as_tensorflow_spells_it(tmp_path):
    whole = np.arange(12, dtype=np.float32).reshape(4, 3)
    halves = [("w", "4 3 2,2:-", whole[2:]), ("w", "4 3 0,2:-", whole[:2])]
    np.testing.assert_array_equal(
        read_bundle(save(tmp_path / "a", *halves)).weights.read("w"), whole
    )
    with pytest.raises(DamagedCheckpointError, match="stored of w does not fill its shape"):
        read_bundle(save(tmp_path / "b", halves[0]))


def test_a_compressed_index(tmp_path):
    """TensorFlow's tables may have Snappy blocks. Its own reader vouches for the one made here."""
    prefix = save(tmp_path / "model", ("w", "", np.float32([1, 2, 3])))
    table = (tmp_path / "model.index").read_bytes()

    def block(content, kind=b"\0"):
        return content + kind + struct.pack("<I", checksum_of(content + kind))

    # Every offset here is below 128, and so is one byte. The footer starts with the second block's.
    entries = pyarrow.compress(table[: table[-48] - 5], "snappy", asbytes=True)
    restarts = struct.pack("<2I", 0, 1)
    index = bytes([0, 1, 2]) + b"x" + bytes([0, len(entries)]) + restarts
    blocks = [block(entries, b"\1"), block(restarts), block(index)]
    handles = bytes([len(blocks[0]), len(restarts), len(blocks[0] + blocks[1]), len(index)])
    (tmp_path / "model.index").write_bytes(b"".join(blocks) + handles.ljust(40, b"\0") + table[-8:])
    assert tf.train.NewCheckpointReader(prefix).get_tensor("w").tolist() == [1, 2, 3]
    assert read_bundle(prefix).weights.read("w").tolist() == [1, 2, 3]


def test_the_hosts_shares_of_checking_miss_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 100)
    arrays = {f"w{n}": np.ones(20 + 9 * n, np.float32) for n in range(5)}
    shards.write_bundle(prefix := str(tmp_path / "model"), in_memory("", arrays), 0, "float32")
    files = list(tmp_path.glob("*.data-*"))
    assert len(files) == 5
    for file in files:
        content = file.read_bytes()
        file.write_bytes(b"\1" + content[1:])
        finders = []
        for host in range(3):
            try:
                read_bundle(prefix).verify(host, 3)
            except DamagedCheckpointError:
                finders.append(host)
        assert len(finders) == 1
        file.write_bytes(content)


def variable(initializer=None, shape=(37, 6), tokens=None):
    dimensions = tuple(zip(("vocab", "d_model"), shape, strict=True))
    return VariableSpec("w", dimensions, np.dtype("float32"), True, initializer, tokens)


@pytest.mark.parametrize(
    ("initializer", "is_drawn_in_parts"),
    [
        (None, True),
        (tf.random_normal_initializer(0.5, 0.02), True),
        (tf.random_uniform_initializer(-0.3, 0.1), True),
        (tf.truncated_normal_initializer(stddev=3), True),
        (tf.variance_scaling_initializer(), True),
        (tf.zeros_initializer(), True),
        (tf.ones_initializer(), False),
        (tf.orthogonal_initializer(), False),
    ],
)
def test_initial_slices_are_those_of_the_whole(initializer, is_drawn_in_parts, monkeypatch):
    whole = initial_values.initial_value(variable(initializer), 7)
    monkeypatch.setattr(initial_values, "_VALUES_AT_ONCE", 30)
    if is_drawn_in_parts:
        monkeypatch.delattr(initial_values, "initial_value")
    wanted = [Part("w", ((3, 20), (0, 6))), Part("w", ((11, 37), (2, 5)))]
    found = dict(fitted({"w": variable(initializer)}, None, 7).parts(wanted))
    for part in wanted:
        np.testing.assert_array_equal(found[part], whole[index_of(part.box)], strict=True)


def test_slices_past_a_smaller_saved_vocabulary_are_zeros(tmp_path):
    saved = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
    source = renamed(
        read_bundle(save(tmp_path / "model", ("old", "", saved))).weights, {"w": "old"}
    )
    state = fitted({"w": variable(shape=(12, 2), tokens=5)}, source, 0)
    found = dict(state.parts([Part("w", ((n, n + 4), (0, 2))) for n in (0, 4, 8)]))
    joined = np.concatenate([found[part] for part in sorted(found)])
    np.testing.assert_array_equal(joined, np.pad(saved, [(0, 7), (0, 0)]))


@pytest.mark.parametrize("family", ["decoders/gpt2", "decoders/qwen2", "encoder_decoders/marian"])
def test_a_hugging_face_model_is_read_slice_by_slice(family, monkeypatch):
    """GPT-2 has fused matrices, Qwen2 transposed ones, and all three renumber their tokens."""
    folder, counts = str(toy.FIXTURES / family), []

    class Counting(InMemory):
        def __getitem__(self, index):
            counts.append((value := super().__getitem__(index)).size)
            return value

    tensors = {n: Counting(t[:]) for n, t in huggingface.open_tensors(folder, "").items()}
    family = huggingface.read_architecture(folder, "")
    weights = huggingface.from_tensors(
        family, family.normalize_tensors(tensors), folder, ""
    ).weights
    for name, shape in weights.shapes.items():
        whole, halves = weights.read(name), [((0, n // 2), (n // 2, n)) for n in shape]
        counts.clear()
        quarters = [Part(name, box) for box in itertools.product(*halves)]
        for part, value in weights.parts(quarters):
            np.testing.assert_array_equal(value, whole[index_of(part.box)], strict=True)
        assert sum(counts) <= whole.size + len(quarters) or name.endswith("_bias"), name


def test_the_originals_saver_restores_what_two_hosts_saved():
    """The original resumes with `Saver`, and fine-tunes with `init_from_checkpoint`."""
    prefix = str(toy.FIXTURES / "format-2" / "model" / "model.ckpt-130")
    ours = dict(read_bundle(prefix).weights.each())
    with tf.Graph().as_default(), tf.Session() as session:
        theirs = {name: tf.get_variable(name, value.shape) for name, value in ours.items()}
        tf.train.Saver().restore(session, prefix)
        np.testing.assert_equal(session.run(theirs), ours)
        tf.train.init_from_checkpoint(prefix, {name: name for name in theirs})
        session.run(tf.global_variables_initializer())
        np.testing.assert_equal(session.run(theirs), ours)

"""Exports a TensorFlow SavedModel that takes text, as t5's does, or ids, with no custom ops."""

import dataclasses
import itertools
import os
import pathlib
import tempfile
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.assembly.spec import ModelSpec
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.compat.eager import eagerly
from mtf_model.convert import tokenizer_files
from mtf_model.errors import UsageError
from mtf_model.inference.decoding import Decoding
from mtf_model.inference.estimator import InferenceModel
from mtf_model.runtime.estimator.factory import make_estimator
from mtf_model.system import storage
from mtf_model.vocabulary.byte_level import ByteLevelVocabulary
from mtf_model.vocabulary.vocabularies import EOS_ID, Vocabularies, is_sentencepiece


@dataclasses.dataclass(frozen=True)
class _Ids:
    """A vocabulary with no `decode_tf`, so that the Estimator returns ids and not text."""

    vocab_size: int


def export_saved_model(
    directory: ModelDirectory,
    spec: ModelSpec,
    step: int,
    folder: str,
    decoding: Decoding,
    scores: bool,
    takes_ids: bool,
) -> str:
    """Writes a SavedModel in a new folder inside `folder`, and returns its path."""
    if not takes_ids and isinstance(spec.vocabularies.targets, ByteLevelVocabulary):
        raise UsageError(
            "format='saved_model' tokenizes inside the graph, and this model's tokenizer runs only "
            "in Python. Use format='saved_model_ids' or 'huggingface'."
        )
    is_lm = spec.network.model_type == "lm"
    sides = (["targets"] if is_lm else ["inputs", "targets"]) if scores else ["inputs"]

    def serving_input_fn() -> Any:
        kind, shape = (tf.int32, [None, None]) if takes_ids else (tf.string, [None])
        received = {side: tf.placeholder(kind, shape, side) for side in sides}
        features = {
            side: _fitted(value if takes_ids else _tokenized(value, side, spec), side, spec)
            for side, value in received.items()
        }
        features["predict_batch_size"] = tf.shape(received[sides[0]])[0]
        return tf.estimator.export.ServingInputReceiver(features, received)

    served = spec
    if takes_ids:
        sizes = (spec.network.input_vocab_size, spec.network.output_vocab_size)
        served = dataclasses.replace(spec, vocabularies=Vocabularies(*map(_Ids, sizes)))
    model_fn = InferenceModel(served, decoding, scores).model_fn
    estimator = make_estimator(model_fn, spec.settings, directory.path, spec.plan.batch_size)
    # A graph that takes text has its vocabulary inside it.
    files = tokenizer_files.in_the_models_ids(spec.vocabularies) if takes_ids else {}
    with eagerly(), tempfile.TemporaryDirectory() as temporary:
        assets = {name: os.path.join(temporary, name) for name in files}
        for name, content in files.items():
            storage.write(assets[name], content)
        # The Estimator ends by renaming a folder, which an object store cannot do.
        local = folder if storage.is_local(folder) else temporary
        path: str = estimator.export_saved_model(
            local, serving_input_fn, assets, checkpoint_path=directory.prefix(step)
        ).decode()
        return path if local == folder else _upload(pathlib.Path(path), folder)


def _upload(saved: pathlib.Path, folder: str) -> str:
    """Copies a SavedModel as a new version. Its graph goes last, so no part of one can load."""
    versions = (os.path.join(folder, str(number)) for number in itertools.count(int(saved.name)))
    target = next(path for path in versions if not storage.exists(path))
    files = [path for path in saved.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda path: path.name == "saved_model.pb"):
        storage.upload(str(file), os.path.join(target, file.relative_to(saved)))
    return target


def _tokenized(texts: Any, side: str, spec: ModelSpec) -> Any:
    """Returns padded ids, ended and cut as `generate` and `score` would have them."""
    vocabulary, texts = getattr(spec.vocabularies, side), tf.strings.strip(texts)
    if is_sentencepiece(vocabulary):
        ids = tf.cast(vocabulary.encode_tf(texts), tf.int32)
    else:  # seqio promises only that a vocabulary encodes one text.
        row = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
        ids = tf.map_fn(vocabulary.encode_tf, texts, fn_output_signature=row)
    length = getattr(spec.plan.lengths, side)
    if spec.network.model_type == "lm":
        return (ids[:, -length:] if side == "inputs" else ids[:, :length]).to_tensor()
    return tf.concat(
        [ids[:, : length - 1], tf.fill([tf.shape(texts)[0], 1], EOS_ID)], 1
    ).to_tensor()


def _fitted(ids: Any, side: str, spec: ModelSpec) -> Any:
    """Pads ids to [batch_size, length]. Spare rows copy the first, so they end when it does."""
    rows, length = spec.plan.batch_size, getattr(spec.plan.lengths, side)
    room = tf.constant([rows, length]) - tf.shape(ids)
    message = f"{side} may have at most {rows} rows of {length} tokens, as was exported."
    with tf.control_dependencies([tf.Assert(tf.reduce_all(room >= 0), [message])]):
        filled = tf.concat([ids, tf.tile(ids[:1], [room[0], 1])], 0)
        return tf.reshape(tf.pad(filled, [[0, 0], [0, room[1]]]), [rows, length])

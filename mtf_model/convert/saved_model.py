"""Exports a TensorFlow SavedModel that takes text, as t5's does, or ids, with no custom ops."""

import dataclasses
import itertools
import os
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.backends.estimator.factory import make_estimator
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.compat.graph_mode import eagerly
from mtf_model.convert import programs
from mtf_model.data.files.saved_templates import Templates
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError
from mtf_model.generate.estimator import InferenceModel
from mtf_model.generate.sampling_params import SamplingParams
from mtf_model.io import storage
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.program import Variables
from mtf_model.models.weights import Weights, fitted
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.vocabularies import EOS_ID, Vocabularies, is_sentencepiece


@dataclasses.dataclass(frozen=True)
class _Ids:
    """A vocabulary with no `decode_tf`, so that the Estimator returns ids and not text."""

    vocab_size: int


def export_saved_model(
    specs: Sequence[ModelSpec],
    trained: TrainedModel,
    folder: str,
    sampling_params: SamplingParams,
    scores: bool,
    templates: Templates | None,
) -> str:
    """Writes a SavedModel in a new folder inside `folder`, and returns its path.

    It has a program for each of `specs`. It takes texts for the `templates`, or with None, ids.
    """
    spec, takes_ids = specs[-1], templates is None
    if not takes_ids and isinstance(spec.vocabularies.targets, ByteLevelVocabulary):
        raise UsageError(
            "format='saved_model' tokenizes inside the graph, and this model's tokenizer runs only "
            "in Python. Use format='saved_model_ids' or 'huggingface'."
        )
    is_lm = spec.network.model_type == "lm"
    sides = (["targets"] if is_lm else ["inputs", "targets"]) if scores else ["inputs"]

    def serving_input_fn() -> Any:
        received: dict[str, Any] = {}
        features = {}
        for side in sides:
            if templates is None:
                features[side] = received[side] = tf.placeholder(tf.int32, [None, None], side)
            else:
                template = templates.template if side == "inputs" else templates.target_template
                texts = _received_texts(side, template, received)
                features[side] = _tokenized(texts, side, spec, sampling_params.limit)
        return tf.estimator.export.ServingInputReceiver(features, received)

    def weights(variables: Variables, seed: int) -> tuple[Weights, int]:
        return fitted(variables, trained.weights, seed), trained.step

    if takes_ids:
        sizes = (spec.network.input_vocab_size, spec.network.output_vocab_size)
        specs = [
            dataclasses.replace(s, vocabularies=Vocabularies(*map(_Ids, sizes))) for s in specs
        ]
    models = [InferenceModel(each, sampling_params, scores, weights, False) for each in specs]

    def model_fn(features: dict[str, Any], mode: str, params: Mapping[str, Any]) -> Any:
        return _by_length(models, features, mode, params)

    # A graph that takes text has its vocabulary inside it.
    files = programs.in_the_models_ids(spec.vocabularies) if takes_ids else {}
    with eagerly(), tempfile.TemporaryDirectory() as temporary:
        estimator = make_estimator(model_fn, spec.settings, temporary, specs[0].plan.batch_size)
        assets = {name: os.path.join(temporary, name) for name in files}
        for name, content in files.items():
            storage.write(assets[name], content)
        # The Estimator ends by renaming a folder, which an object store cannot do.
        local = folder if storage.is_local(folder) else temporary
        path: str = estimator.export_saved_model(
            local, serving_input_fn, assets, checkpoint_path=trained.weights.origin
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


def _received_texts(side: str, source: str | None, received: dict[str, Any]) -> Any:
    """Returns a side's texts, and adds the inputs that they are made from to `received`.

    A template of several columns takes an input for each, under the column's name.
    """
    template = Template.parse(source) if source else Template.of_column(side)
    if len(template.names) == 1:
        template = template.with_column(side)
    pieces = [template.texts[0]]
    for name, text in zip(template.slots, template.texts[1:], strict=True):
        if name not in received:
            received[name] = tf.placeholder(tf.string, [None], side)
        pieces += [tf.strings.strip(received[name]), text]
    return tf.strings.join(pieces)


def _tokenized(texts: Any, side: str, spec: ModelSpec, new_tokens: int) -> Any:
    """Returns padded ids, ended and cut as `generate` and `score` would have them."""
    vocabulary, texts = getattr(spec.vocabularies, side), tf.strings.strip(texts)
    if is_sentencepiece(vocabulary):
        ids = tf.cast(vocabulary.encode_tf(texts), tf.int32)
    else:  # seqio promises only that a vocabulary encodes one text.
        row = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
        ids = tf.map_fn(vocabulary.encode_tf, texts, fn_output_signature=row)
    length = getattr(spec.plan.lengths, side)
    if spec.network.model_type == "lm" and side == "targets":
        return ids.to_tensor()  # The score of a part would be wrong, so a long text is refused.
    if spec.network.model_type == "lm":
        sizes, kept = ids.row_lengths(), spec.plan.lengths.kept_of_a_prompt(length + 1, new_tokens)
        first_kept = tf.where_v2(sizes > length, sizes - kept, 0)
        return tf.ragged.boolean_mask(
            ids, tf.ragged.range(sizes) >= first_kept[:, None]
        ).to_tensor()
    return tf.concat(
        [ids[:, : length - 1], tf.fill([tf.shape(texts)[0], 1], EOS_ID)], 1
    ).to_tensor()


def _by_length(
    models: Sequence[InferenceModel], ids: Mapping[str, Any], mode: str, params: Mapping[str, Any]
) -> Any:
    """Returns the Estimator's spec, whose predictions come from the shortest program that fits."""
    first, *longer = models
    with tf.control_dependencies(
        [_check_capacity(ids, first.spec.plan.batch_size, models[-1].spec)]
    ):
        ids = {side: tf.identity(rows) for side, rows in ids.items()}

    def predict(model: InferenceModel, rows: Mapping[str, Any]) -> Any:
        features = {side: _fitted(each, side, model.spec) for side, each in rows.items()}
        count = tf.shape(next(iter(rows.values())))[0]
        return model.model_fn({**features, "predict_batch_size": count}, mode, params)

    # No branch of a graph can make variables, so this program is outside them all.
    usual = predict(first, ids)
    if not longer:
        return usual
    widths = {**models[-1].spec.plan.lengths.as_dict(), "outputs": first.sampling_params.limit}

    def predict_row(candidates: Sequence[InferenceModel], row: Mapping[str, Any]) -> Any:
        model, *others = candidates
        batch = {side: each[None] for side, each in row.items()}

        def here() -> Any:
            found = predict(model, batch).predictions
            return {
                name: (_padded(value, widths[name]) if value.dtype == tf.int32 else value)[0]
                for name, value in found.items()
            }

        if not others:
            return here()
        return tf.cond(_fit(batch, model.spec), here, lambda: predict_row(others, row))

    def row_by_row() -> Any:
        kinds = {name: value.dtype for name, value in usual.predictions.items()}
        # AutoGraph would spend minutes rewriting the source of Mesh TensorFlow.
        work = tf.autograph.experimental.do_not_convert(lambda row: predict_row(longer, row))
        with tf.variable_scope(tf.get_variable_scope(), reuse=True):
            return tf.map_fn(work, ids, fn_output_signature=kinds, parallel_iterations=1)

    predictions = tf.cond(_fit(ids, first.spec), lambda: usual.predictions, row_by_row)
    return usual._replace(predictions=predictions, export_outputs=None)  # Estimator derives these.


def _fit(ids: Mapping[str, Any], spec: ModelSpec) -> Any:
    """Returns whether all that lies beyond a program's lengths is padding."""
    beyond = (rows[:, getattr(spec.plan.lengths, side) :] for side, rows in ids.items())
    return tf.reduce_all([tf.reduce_all(tf.equal(each, 0)) for each in beyond])


def _check_capacity(ids: Mapping[str, Any], max_rows: int, longest: ModelSpec) -> Any:
    lengths = " and ".join(f"{getattr(longest.plan.lengths, s)} tokens of {s}" for s in ids)
    message = f"This export takes at most {max_rows} rows, each of at most {lengths}."
    are_few = [tf.shape(rows)[0] <= max_rows for rows in ids.values()]
    return tf.Assert(tf.reduce_all([*are_few, _fit(ids, longest)]), [message])


def _fitted(ids: Any, side: str, spec: ModelSpec) -> Any:
    """Returns ids as [batch_size, length]. Spare rows copy the first, so they end when it does."""
    rows, length = spec.plan.batch_size, getattr(spec.plan.lengths, side)
    filled = tf.concat([ids, tf.tile(ids[:1], [rows - tf.shape(ids)[0], 1])], 0)
    return tf.reshape(_padded(filled[:, :length], length), [rows, length])


def _padded(rows: Any, length: int) -> Any:
    return tf.pad(rows, [[0, 0], [0, length - tf.shape(rows)[1]]])

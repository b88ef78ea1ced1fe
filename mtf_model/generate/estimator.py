"""The `model_fn` of a `TPUEstimator` that evaluates and predicts, with the original's features."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.backends.estimator.lowering import lower
from mtf_model.checkpoint.directory import read_with_frozen
from mtf_model.errors import UsageError
from mtf_model.generate.in_graph import program_for
from mtf_model.generate.sampling_params import SamplingParams
from mtf_model.loader.spec import ModelSpec
from mtf_model.models import adapters
from mtf_model.models.decoding.beam import BeamSearch
from mtf_model.models.decoding.decode import Decode, UserPrediction
from mtf_model.models.program import Program, Variables, signature_of, trace
from mtf_model.models.score import Score, TokenMetrics
from mtf_model.models.weights import Weights, fitted

_Modes = tf.estimator.ModeKeys


@dataclasses.dataclass(frozen=True)
class InferenceModel:
    """Builds the graphs of an Estimator's `evaluate` and `predict`.

    Attributes:
        scores: Whether the predictions are the targets' log-likelihoods, in place of outputs.
        unsaved: Returns the weights and the step to use while the directory has no checkpoint.
        reads_checkpoints: If not, `unsaved` gives the weights whatever checkpoint is named.
    """

    spec: ModelSpec
    sampling_params: SamplingParams
    scores: bool
    unsaved: Callable[[Variables, int], tuple[Weights, int]] | None = None
    reads_checkpoints: bool = True

    def model_fn(self, features: dict[str, Any], mode: str, params: Mapping[str, Any]) -> Any:
        real_rows = features.get("predict_batch_size")
        features = self.shaped(features, mode)
        program = self._program(mode)
        inputs = dict(features)
        if isinstance(program, Decode | BeamSearch):
            inputs = {"inputs": features["inputs"], **self._draws(features["inputs"])}
        variables = trace(program, signature_of(inputs)).variables
        seed = self.spec.settings.seed or 0
        number = tf.random.uniform([], maxval=2**31 - 1, dtype=tf.int32)
        lowered = lower(program, inputs, number, seed, self.spec.settings, params)

        def saved(path: str | None) -> tuple[Weights, int]:
            if self.unsaved and (path is None or not self.reads_checkpoints):
                return self.unsaved(variables, seed)
            checkpoint = read_with_frozen(str(path))
            return fitted(variables, adapters.merged(checkpoint.weights), seed), checkpoint.step

        outputs = lowered.outputs
        if mode == _Modes.EVAL:
            parts = [outputs[name] for name in ("nats", "correct", "counts")]
            results = {"loss": outputs["objective"], "eval_metrics": (_metrics, parts)}
        else:
            predictions = self._predictions(features, outputs, on_tpu=bool(params.get("use_tpu")))
            results = {"predictions": {k: v[:real_rows] for k, v in predictions.items()}}
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, scaffold_fn=lambda: lowered.scaffold(saved), **results
        )

    def shaped(self, features: Mapping[str, Any], mode: str) -> dict[str, Any]:
        """Gives the model's features their full static shapes, and leaves out any others."""
        plan, members = self.spec.plan, self.spec.settings.ensemble_inputs
        rows = [*([members] if members and mode == _Modes.TRAIN else []), plan.batch_size]
        shaped = {}
        for name, value in features.items():
            side, _, suffix = name.partition("_")
            if side in ("inputs", "targets") and suffix in (
                "",
                "segmentation",
                "subsegmentation",
                "position",
            ):
                shape = [*rows, getattr(plan.lengths, side)]
                if value.shape.num_elements() not in (None, math.prod(shape)):
                    raise UsageError(
                        f"The feature {name!r} has shape {value.shape}, and batch_size and "
                        f"sequence_length call for {shape}. Batch and pad it to that."
                    )
                shaped[name] = tf.reshape(tf.cast(value, tf.int32), shape)
        return shaped

    def _program(self, mode: str) -> Program:
        network, predict_fn = self.spec.network, self.spec.settings.predict_fn
        if mode == _Modes.EVAL:
            return TokenMetrics(network)
        if self.scores:
            return UserPrediction(network, predict_fn, "scores") if predict_fn else Score(network)
        return program_for(self.spec, self.sampling_params)

    def _draws(self, inputs: Any) -> dict[str, Any]:
        if not self.sampling_params.temperature:
            return {}
        rows, length = inputs.shape.as_list()
        steps = length if self.spec.network.model_type == "aligned" else self.sampling_params.limit
        return {
            "draws": tf.random.uniform([rows, steps]),
            "temperature": tf.fill([rows], self.sampling_params.temperature),
            "top_p": tf.fill([rows], self.sampling_params.top_p),
        }

    def _predictions(
        self, features: Mapping[str, Any], outputs: Mapping[str, Any], on_tpu: bool
    ) -> dict[str, Any]:
        """Returns text where the graph can make it, and ids on a TPU."""

        def text(ids: Any, vocabulary: Any) -> Any:
            ids = mtf_utils.clean_decodes(tf.abs(ids))
            return (
                ids if on_tpu or not hasattr(vocabulary, "decode_tf") else vocabulary.decode_tf(ids)
            )

        vocabularies = self.spec.vocabularies
        if self.scores:
            return {
                "targets": text(features["targets"], vocabularies.targets),
                "scores": outputs["scores"],
            }
        limit = None if self.spec.settings.predict_fn else self.sampling_params.limit
        return {
            "inputs": text(features["inputs"], vocabularies.inputs),
            "outputs": text(outputs["outputs"][:, :limit], vocabularies.targets),
        }


def _metrics(nats: Any, correct: Any, counts: Any) -> dict[str, Any]:
    tokens = tf.reduce_sum(counts, -1)
    whole = tf.equal(tf.reduce_sum(correct, -1), tokens)
    return {
        "neg_log_perplexity": tf.metrics.mean(-nats, counts),
        "token_accuracy": tf.metrics.mean(correct, counts),
        "sequence_accuracy": tf.metrics.mean(tf.cast(whole, tf.float32), tf.minimum(tokens, 1.0)),
        "num_eval_tokens": mtf_utils.metric_sum(counts, name="num_eval_tokens"),
    }

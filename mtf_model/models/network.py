"""The transformer that a model's gin bindings describe, and how features enter it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.config.bindings import Bindings
from mtf_model.errors import UsageError
from mtf_model.layers import boundaries, loss, stacks, transformer_internals
from mtf_model.layers.chunks import ChunkedLogits
from mtf_model.layers.compiler_hints import Cuts
from mtf_model.layers.hardware import Hardware
from mtf_model.layers.options import Layers, bound_options
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.precision import Precision

Features = Mapping[str, Any]
# The optional feature that a language model reads, in place of a start token and its targets.
DECODER_INPUTS = "decoder_inputs"
_DECODER_BLOCKS = ("decoder", f"{transformer.__name__}.make_layer_stack", "num_layers")


@dataclasses.dataclass(frozen=True)
class Network:
    """A transformer's definition. Building it needs `bindings` to be active, as in `assemble`."""

    bindings: Bindings
    model_type: str
    input_vocab_size: int
    output_vocab_size: int
    mesh: Mesh
    precision: Precision
    hardware: Hardware = dataclasses.field(default_factory=Hardware)

    @property
    def continues_prompts(self) -> bool:
        """Whether inputs and targets form one sequence."""
        return self.model_type in ("lm", "delimited_lm")

    @property
    def has_decoder(self) -> bool:
        """False for an encoder alone, which is a bitransformer whose decoder has no blocks."""
        return self.bindings.values.get(_DECODER_BLOCKS) != 0

    def check_has_decoder(self, work: str) -> None:
        if not self.has_decoder:
            raise UsageError(
                f"This model is an encoder with no decoder, so it cannot {work}. Call encode, or "
                "use the encoder-decoder that it was taken from."
            )

    @property
    def scores_first_tokens(self) -> bool:
        """Whether an example's first token is predicted. With no start token, it is only read."""
        return self.model_type != "lm" or self.options[-1].attend_to_start

    @property
    def mesh_shape(self) -> Any:
        return mtf.Shape([mtf.Dimension(*axis) for axis in self.mesh.axes])

    @property
    def layout_rules(self) -> Any:
        return mtf.LayoutRules(self.mesh.rules)

    @property
    def variable_dtype(self) -> Any:
        return variable_dtype(self.precision)

    @functools.cached_property
    def options(self) -> list[Layers]:
        """The `Layers` of each stack. Reading them from gin waits for any graph being built."""
        found = []
        with self.bindings.active():
            for scope in ("encoder", "decoder") if self.model_type == "bitransformer" else (None,):
                with gin.config_scope(scope):
                    found.append(bound_options())
        return found

    @property
    def tokens_before_masked_padding(self) -> int | None:
        """The vocabulary's size if the embedding's rows beyond it are masked, or else None."""
        is_masked = all(options.mask_padded_vocabulary for options in self.options)
        return min(self.input_vocab_size, self.output_vocab_size) if is_masked else None

    def build(self, cuts: Cuts | None = None, whole_targets: Any = None) -> Any:
        """Returns a new `Bitransformer` or `Unitransformer`.

        Args:
            cuts: Marks where each layer begins, for a pipeline.
            whole_targets: The whole batch's targets, if the model will be given only a microbatch.
        """
        model = mtf_utils.build_model(
            self.model_type,
            self.input_vocab_size,
            self.output_vocab_size,
            self.layout_rules,
            self.mesh_shape,
        )
        is_float16 = self.precision.activations == "float16"
        stacks.adapt(model, cuts, is_float16, self.hardware)
        loss.install(decoder_of(model), self.options[-1], is_float16, whole_targets)
        return model

    def joined(self, features: Features) -> Features:
        """Returns the features as the model reads them. A language model gets one sequence."""
        if self.continues_prompts and "inputs" in features:
            features = dict(transformer_internals.join_inputs_and_targets(features))
        if self.scores_first_tokens or DECODER_INPUTS in features:
            return features
        targets, segments = features["targets"], features.get("targets_segmentation")
        return {**features, "targets": boundaries.with_first_tokens_as_prompts(targets, segments)}

    def forward(
        self, model: Any, features: Features, mode: str, microbatches: int = 1
    ) -> tuple[Any, Any]:
        """Runs the model on `joined` features, packed or not.

        Returns:
            The logits, [..., length, vocab], and Mesh TensorFlow's objective (None in the mode
            "score").
        """
        targets = features["targets"]
        segments = features.get("targets_segmentation")
        if self.model_type == "bitransformer":
            inputs = features["inputs"]
            placement = {
                "encoder_sequence_id": features.get("inputs_segmentation"),
                "encoder_position": features.get("inputs_position"),
                "decoder_sequence_id": segments,
                "decoder_subsequence_id": features.get("targets_subsegmentation"),
                "decoder_position": features.get("targets_position"),
            }
        elif self.model_type == "aligned":
            inputs = features["inputs"]
            # Without a sequence id, tokens would attend to the padding after them.
            placement = {
                "sequence_id": features.get("inputs_segmentation") or mtf.minimum(inputs, 1),
                "position": features.get("inputs_position"),
            }
        else:
            inputs = features.get(DECODER_INPUTS) or transformer.autoregressive_inputs(
                targets, sequence_id=segments
            )
            placement = {"sequence_id": segments, "position": features.get("targets_position")}
        logits, objective = model.call_simple(
            inputs=inputs,
            targets=targets,
            compute_loss=mode != "score",
            mode=mode,
            variable_dtype=self.variable_dtype,
            num_microbatches=microbatches,
            **placement,
        )
        return logits, objective

    def cross_entropy(self, logits: Any, targets: Any) -> tuple[Any, Any]:
        """Returns float32 nats for each target token, and 1.0 for each token that counts.

        Padding and prompts do not count, and cost 0. Both results have the shape of `targets`.
        """
        counts = mtf.to_float(mtf.greater(targets, 0))
        if self.model_type == "delimited_lm":
            counts *= mtf.to_float(mtf.logical_not(transformer.delimited_lm_inputs_mask(targets)))
        if isinstance(chunked := logits.operation, ChunkedLogits):
            return (chunked.log_sum - chunked.of_target) * counts, counts
        # The same operations as in the objective, so that a compiler does them once.
        nats = mtf.layers.softmax_cross_entropy_with_logits(
            mtf.to_float(logits), mtf.maximum(targets, 0), logits.shape.dims[-1]
        )
        return nats * counts, counts


def decoder_of(model: Any) -> Any:
    """Returns the `Unitransformer` that produces a model's logits."""
    return getattr(model, "decoder", model)


def variable_dtype(precision: Precision) -> Any:
    weights = tf.as_dtype(precision.weights)
    return mtf.VariableDType(weights, weights, tf.as_dtype(precision.activations))

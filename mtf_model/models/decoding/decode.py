"""Greedy decoding and sampling, with a KV cache."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.errors import UsageError
from mtf_model.layers import transformer_internals
from mtf_model.models.decoding import sampling
from mtf_model.models.decoding.kv_cache import AttentionCache
from mtf_model.models.decoding.output_rules import OutputRules
from mtf_model.models.network import Features, Network, decoder_of
from mtf_model.models.program import Built


@dataclasses.dataclass(frozen=True)
class Decode:
    """The program that turns `inputs` into `outputs`, ids of shape [batch, length].

    A row of `outputs` may go on after its end-of-sequence token, or beyond `limit`.

    Attributes:
        limit: The most tokens in an output.
        sampler: None for the likeliest token. A `GraphSampler` needs more features.
    """

    network: Network
    limit: int
    sampler: sampling.GraphSampler | None = None
    rules: OutputRules = dataclasses.field(default_factory=OutputRules)

    def build(self, features: Features) -> Built:
        model = self.network.build()
        inputs = features["inputs"]
        if self.network.model_type == "aligned":
            return Built({"outputs": self._label(model, features)})

        # Mesh TensorFlow always decodes greedily here. To sample, its logits are replaced by a
        # one-hot vector of the sampled token.
        options = {"temperature": 0.0, "sampling_keep_top_k": -1}
        cache = AttentionCache(rows_in_step=not self.network.continues_prompts)
        with self._editing(model, features), cache.active():
            if self.network.continues_prompts:
                outputs = model.sample_autoregressive(
                    with_room_to_continue(model, inputs, self.limit),
                    max_steps=self.limit,
                    variable_dtype=self.network.variable_dtype,
                    remove_partial_sequences=True,
                    **options,
                )
            else:
                outputs = model.decode(
                    inputs,
                    variable_dtype=self.network.variable_dtype,
                    beam_size=1,
                    max_decode_length=self.limit,
                    **options,
                )
        return Built({"outputs": outputs})

    def _editing(self, model: Any, features: Features) -> contextlib.AbstractContextManager[None]:
        if self.sampler is None and not self.rules.edits_logits:
            return contextlib.nullcontext()
        return transformer_internals.editing_logits(
            decoder_of(model), functools.partial(self._edited, features)
        )

    def _edited(self, features: Features, context: Any, logits: Any) -> Any:
        """Applies the rules to a step's logits, and then samples from them."""
        ids = _tokens_so_far(context) if self.rules.reads_tokens else None
        if context.mode != "incremental":
            return logits
        written = context.position
        if self.network.continues_prompts:
            written -= prompt_lengths(features["inputs"])
        logits = self.rules.apply(self.network, logits, ids, context.position, written, self.limit)
        if self.sampler is None:
            return logits
        draws = features["draws"]
        draw = mtf.gather(draws, written, draws.shape.dims[-1])
        chosen = self.sampler.choose(logits, draw, features)
        return mtf.one_hot(chosen, logits.shape.dims[-1], dtype=logits.dtype)

    def _label(self, model: Any, features: Features) -> Any:
        """Returns one token for each input token, all at once."""
        inputs = features["inputs"]
        logits, _ = self.network.forward(model, {"inputs": inputs, "targets": inputs}, "score")
        if self.sampler is None:
            labels = mtf.argmax(logits, logits.shape.dims[-1])
        else:
            labels = self.sampler.choose(logits, features["draws"], features)
        return labels * mtf.minimum(inputs, 1)


@dataclasses.dataclass(frozen=True)
class UserPrediction:
    """The program that returns a user's `predict_fn` under the name `output`."""

    network: Network
    predict_fn: Callable[..., Any]
    output: str

    def build(self, features: Features) -> Built:
        if self.output == "scores":
            features = self.network.joined(features)
        result = self.predict_fn(
            model=self.network.build(),
            features=dict(features),
            variable_dtype=self.network.variable_dtype,
        )
        wanted = ["batch"] if self.output == "scores" else ["batch", "length"]
        if not isinstance(result, mtf.Tensor) or result.shape.ndims != len(wanted):
            raise UsageError(
                f"predict_fn returned {result}, but {self.output} must be an mtf.Tensor with the "
                f"dimensions {wanted}. It is called both to predict and to score, so use a model "
                "without it for the other."
            )
        return Built({self.output: result})


def _tokens_so_far(context: Any) -> Any:
    """Returns the prompt and the output so far, which it keeps among the decoder's states."""
    ids = context.inputs
    if context.mode == "incremental":
        (before,) = context.get_states(1)
        places = mtf.range(ids.mesh, context.length_dim, before.dtype)
        ids = mtf.where(mtf.equal(places, context.position - 1), ids, before, before.shape)
    context.record_new_states([ids])
    return ids


def prompt_lengths(prompts: Any) -> Any:
    """Returns the number of tokens before the padding in each row."""
    return mtf.reduce_sum(mtf.minimum(prompts, 1), reduced_dim=prompts.shape.dims[-1])


def with_room_to_continue(model: Any, prompts: Any, steps: int) -> Any:
    """Pads prompts by `steps`, or as far as a model's table of positions reaches."""
    length = prompts.shape.dims[-1]
    if model.max_length_dim is not None:
        steps = max(0, min(steps, model.max_length_dim.size - length.size))
    return mtf.pad(prompts, [0, steps], length.name)

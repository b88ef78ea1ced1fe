"""The two programs that the engine drives: the prefill, and one decoding step.

A server also reads a long prompt in chunks, each of which is a step of many tokens.

Between calls, each request's state stays on the devices, in a row of several arrays. A row of the
KV cache is made of KV slots, each of which holds one token. Without beams, a token's KV slot is its
position. A request's beams share one row: a token takes any free KV slot, and a mask shows each
beam its own ancestors. So reordering beams copies nothing, and a common prefix is read once.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer

from mtf_model.errors import UsageError
from mtf_model.layers import boundaries, transformer_internals
from mtf_model.layers.compiler_hints import (
    Attended,
    Live,
    Scattered,
    live_until_padding,
    marked_attention,
)
from mtf_model.layers.examples import take
from mtf_model.models.decoding.kv_cache import ending_in
from mtf_model.models.network import Features, Network, decoder_of
from mtf_model.models.program import Built, FeatureSpec, Signature
from mtf_model.tokenizers.vocabularies import EOS_ID

BATCH, BEAM, KV_SLOT, MEMORY = "batch", "beam", "kv_slot", "memory_length"
_ONE = mtf.Dimension("one", 1)
LOGITS, NORMALIZERS = "logits", "normalizers"
# The decoder's states are numbered. The others are the encoder's, and each KV slot's position.
_STATE, _KEYS, _VALUES = "state_", "encoder_keys_", "encoder_values_"
_SOURCE, _PLACES = "source", "kv_slot_positions"


class UndrivableError(UsageError):
    """A layer keeps its decoding state in a way that only Mesh TensorFlow's own loop can serve."""


@dataclasses.dataclass(frozen=True)
class Prefill:
    """The program that turns `inputs` into the state from which their decoding starts.

    It runs the encoder, or else reads the prompt. A prompt's last token is left to the first step.

    Attributes:
        kv_cache_dtype: The dtype of plain attention's keys and values, if not the activations'.
        skips_padding: Whether matrix products may skip the padding after each input.
    """

    network: Network
    kv_cache_dtype: str | None = None
    skips_padding: bool = False

    def build(self, features: Features) -> Built:
        model, ids = self.network.build(), features["inputs"]
        batch, length = ids.shape.dims
        if self.skips_padding:
            ids = live_until_padding(ids)
        options = {"variable_dtype": self.network.variable_dtype, "temperature": 0.0}
        if self.network.continues_prompts:
            decode = functools.partial(model.sample_autoregressive, ids, **options)
        else:
            table = model.decoder.max_length_dim or length
            options.update(beam_size=1, max_decode_length=min(length.size, table.size))
            decode = functools.partial(model.decode, ids, **options)
        stored: dict[Any, Any] = {}
        wrapper = functools.partial(self._attend, stored)
        with transformer_internals.wrapping_attention(wrapper):
            context = transformer_internals.first_part(decoder_of(model), decode)

        kv_slots = mtf.Dimension(KV_SLOT, length.size if self.network.continues_prompts else 1)
        state = {_PLACES: mtf.broadcast(mtf.range(ids.mesh, kv_slots, tf.int32), [batch, kv_slots])}
        for number, tensor in enumerate(context.new_states):
            state[f"{_STATE}{number}"] = self._first_state(
                stored.get(tensor, tensor), batch, kv_slots
            )
        if not self.network.continues_prompts:
            state[_SOURCE] = mtf.rename_dimension(ids, length.name, MEMORY)
        for number, constant in enumerate(context.constant_states):
            if not isinstance(constant, tuple) or len(constant) != 3:
                raise UndrivableError("a layer records a constant state of its own")
            keys, values = (stored.get(tensor, tensor) for tensor in constant[:2])
            state[f"{_KEYS}{number}"] = _laid_out(keys, MEMORY)
            state[f"{_VALUES}{number}"] = _laid_out(values, MEMORY)
        return Built(state)

    def _attend(
        self, stored: dict[Any, Any], attend: Any, q: Any, k: Any, v: Any, *rest: Any, **named: Any
    ) -> Any:
        """Wraps attention. `stored` maps its keys and values to their casts to `kv_cache_dtype`.

        The prefill reads those casts too, so a prompt gives the same if it is read in chunks.
        """
        result = marked_attention(attend, q, k, v, *rest, **named)
        if not self.kv_cache_dtype or not isinstance(result.operation, Attended):
            return result
        if not transformer_internals.plain_attention_kind(named.get("context"), k, v):
            return result
        stored.update({x: mtf.cast(x, tf.as_dtype(self.kv_cache_dtype)) for x in (k, v)})
        k, v = (mtf.cast(stored[x], x.dtype) for x in (k, v))
        return marked_attention(attend, q, k, v, *rest, **named)

    def _first_state(self, state: Any, batch: Any, kv_slots: Any) -> Any:
        names = state.shape.dimension_names
        if "length" in names or BATCH not in names:
            raise UndrivableError(f"a layer records a state of shape {state.shape}")
        others = [dim for dim in state.shape.dims if dim.name not in (BATCH, MEMORY)]
        if not self.network.continues_prompts:
            own = kv_slots if MEMORY in names else mtf.Dimension(BEAM, 1)
            state = mtf.zeros(state.mesh, [batch, own, *others], state.dtype)
        elif MEMORY in names:
            state = mtf.rename_dimension(state, MEMORY, KV_SLOT)
        else:
            state = mtf.broadcast(state, [batch, mtf.Dimension(BEAM, 1), *others])
        return _laid_out(state, KV_SLOT) if MEMORY in names else state


def _laid_out(cache: Any, length: str) -> Any:
    """Returns keys or values as [batch, heads, length, d_kv]."""
    return ending_in(cache, length, cache.shape.dims[-1].name)


def keys_and_values(state: Signature) -> frozenset[str]:
    """Returns the names of those arrays of a prefill's state that only attention reads."""
    by_position = (
        name for name, s in state.items() if {KV_SLOT, MEMORY} & dict(s.dimensions).keys()
    )
    return frozenset(by_position) - {_SOURCE, _PLACES}


def state_signature(state: Signature, sizes: Mapping[str, int]) -> dict[str, FeatureSpec]:
    """Returns the signature of a prefill's state, with other sizes for the named dimensions."""
    return {
        name: FeatureSpec(tuple((d, sizes.get(d, size)) for d, size in s.dimensions), s.dtype)
        for name, s in state.items()
    }


@dataclasses.dataclass(frozen=True)
class Step:
    """The program that reads a token for each beam, and returns `logits` and the changed state.

    Its features are the state, and `tokens` and `positions`, [batch, beam]. A model that suppresses
    tokens also returns `normalizers`, [batch, beam, 1], of the logits before that. With an encoder
    and no beams, `kv_rows`, [batch], is the row whose encoder keys and values each row reads: its
    own, or another with the same input.

    Attributes:
        has_beams: Whether the rows are beams. Then `positions` is [batch], and there are more
            features: `parents` and `kv_slots`, [batch, beam], which say what beam each continues
            and where it writes, and `visible`, [batch, beam, kv_slot]. A KV slot past the last is
            not written.
        never_ends: Whether the end-of-sequence token is barred.
        skips_padding: Whether matrix products may skip the rows that write no KV slot. That needs
            layers in which such padding cannot affect the other rows.
    """

    network: Network
    has_beams: bool
    never_ends: bool = False
    skips_padding: bool = False

    def fed_signature(self, sizes: Mapping[str, int]) -> dict[str, FeatureSpec]:
        """Returns the signature of the features that are not state."""

        def spec(*names: str, dtype: str = "int32") -> FeatureSpec:
            return FeatureSpec(tuple((name, sizes[name]) for name in names), dtype)

        each = spec(BATCH, BEAM)
        if not self.has_beams:
            kv_rows = {} if self.network.continues_prompts else {"kv_rows": spec(BATCH)}
            return {"tokens": each, "positions": each, **kv_rows}
        others = {"positions": spec(BATCH), "visible": spec(BATCH, BEAM, KV_SLOT, dtype="bool")}
        return {**dict.fromkeys(("tokens", "parents", "kv_slots"), each), **others}

    def build(self, features: Features) -> Built:
        model, tokens = self.network.build(), features["tokens"]
        decoder, mesh = decoder_of(model), tokens.mesh
        cache = _Cache(features, self.has_beams, self.network.variable_dtype.activation_dtype)
        if self.skips_padding:
            tokens = Live(tokens, cache.is_written()).result
        reach = min(dim.size for dim in (cache.kv_slots, decoder.max_length_dim) if dim)
        length = mtf.Dimension("length", reach)
        of_the_encoder = {} if self.network.continues_prompts else self._encoded(model, features)
        context = transformer.Context(
            model=decoder,
            mesh=mesh,
            batch_dims=tokens.shape.dims,
            length_dim=length,
            variable_dtype=self.network.variable_dtype,
            mode="incremental",
            position=features["positions"],
            states=cache.states,
            new_states=[],
            write_priority=mtf.range(mesh, length, tf.int32),
            read_priority=features["positions"],
            inputs=tokens,
            **of_the_encoder,
        )
        with (
            transformer_internals.wrapping_attention(cache.attend),
            tf.variable_scope(decoder.name),
        ):
            logits = mtf.to_float(transformer_internals.logits_of(decoder, context, tokens))
        vocab = decoder.output_vocab_dim
        if self.never_ends:
            goes_on = mtf.not_equal(mtf.range(mesh, vocab, tf.int32), EOS_ID)
            logits += transformer_internals.mask_as_bias(goes_on, tf.float32)
        logits = mtf.transpose(logits, [*tokens.shape.dims, vocab])
        outputs = {LOGITS: logits, **cache.changed(context.new_states)}
        if (normalizers := boundaries.normalizers_before_suppressing(context)) is not None:
            outputs[NORMALIZERS] = mtf.broadcast(normalizers, [*tokens.shape.dims, _ONE])
        return Built(outputs)

    def _encoded(self, model: Any, features: Features) -> dict[str, Any]:
        """Returns what a `Context` knows of the encoder. Of its output, only the shape is kept."""
        source, dtype = features[_SOURCE], self.network.variable_dtype
        memory = source.shape.dims[-1]
        count = sum(name.startswith(_KEYS) for name in features)
        shape = mtf.Shape([*source.shape.dims, model.encoder.model_dim])

        def read(name: str) -> Any:
            return mtf.cast(features[name], dtype.activation_dtype)

        return {
            "sequence_id": 1,
            "encoder_output": Absent(source.mesh, 0, shape, dtype.activation_dtype).outputs[0],
            "encoder_sequence_id": mtf.minimum(source, 1),
            "encoder_inputs": source,
            "shared_params": transformer_internals.shared_params(model, source.mesh, dtype),
            "constant_states": [
                (read(f"{_KEYS}{n}"), read(f"{_VALUES}{n}"), memory) for n in range(count)
            ],
        }


@dataclasses.dataclass(frozen=True)
class PrefillChunk(Step):
    """A step whose rows are consecutive tokens of a prompt. It returns the state, and no logits."""

    has_beams: bool = False

    def build(self, features: Features) -> Built:
        outputs, places = super().build(features).outputs, features[_PLACES]
        state = {name: outputs[name] for name in outputs if name not in (LOGITS, NORMALIZERS)}
        positions = mtf.range(places.mesh, places.shape.dims[-1], tf.int32)
        return Built({**state, _PLACES: mtf.broadcast(positions, places.shape)})


class Absent(mtf.Constant):  # type: ignore[misc]
    """Stands for a tensor that a step does not have. A graph whose results need one is refused."""


class _Cache:
    """Gives a step's layers their states, and makes their attention use the KV cache.

    A layer gets a stand-in for its keys and values. What it adds to that goes to the real ones.
    """

    def __init__(self, features: Features, has_beams: bool, dtype: Any) -> None:
        self._features, self._has_beams, self._dtype = features, has_beams, dtype
        self._batch, self._beam = features["tokens"].shape.dims
        self._targets = features["kv_slots" if has_beams else "positions"]
        self._names = [f"{_STATE}{n}" for n in range(sum(f.startswith(_STATE) for f in features))]
        self._written: dict[str, Any] = {}
        self.kv_slots = features[_PLACES].shape.dims[-1]
        self.states = [self._state(features[name]) for name in self._names]
        if has_beams:
            self._write(_PLACES, features["positions"])

    def is_written(self) -> Any:
        """Returns whether each row has a KV slot. The others are padding."""
        is_inside = mtf.less(self._targets, self.kv_slots.size)
        return mtf.logical_and(mtf.greater_equal(self._targets, 0), is_inside)

    def _state(self, kept: Any) -> Any:
        if self.kv_slots in kept.shape.dims:
            return Absent(kept.mesh, 0, mtf.Shape([]), self._dtype).outputs[0]
        if not self._has_beams:
            return kept
        return take(kept, self._features["parents"], self._beam, [self._batch])

    def changed(self, new_states: list[Any]) -> dict[str, Any]:
        """Returns the state after the step, by name."""
        changed = dict(self._written)
        for name, state in zip(self._names, new_states, strict=True):
            shape = self._features[name].shape
            if self.kv_slots not in shape.dims:
                changed[name] = mtf.broadcast(state, shape)
            elif name not in changed:
                raise UndrivableError("a layer has a KV cache that plain attention does not read")
        return changed

    def attend(
        self,
        attend: Callable[..., Any],
        q: Any,
        k: Any,
        v: Any,
        memory_length_dim: Any,
        key_dim: Any,
        value_dim: Any,
        bias: Any = None,
        *others: Any,
        context: Any = None,
        **options: Any,
    ) -> Any:
        kind, memory = transformer_internals.plain_attention_kind(context, k, v), memory_length_dim
        wanted = q.shape - key_dim + value_dim
        if kind == "self":
            names = self._names[: len(context.new_states)][-2:]
            new = (transformer_internals.parts_of_cache(x)[1] for x in (k, v))
            k, v = map(self._write, names, new)
            bias, memory = self._by_kv_slot(bias, memory), self.kv_slots
        if kind:
            own = (q.shape - k.shape).dims
            q = mtf.transpose(q, [*(q.shape - own - key_dim), *own, key_dim])
        if kind and kind != "self":
            options["kv_rows"] = self._features.get("kv_rows")
        result = marked_attention(
            attend, q, k, v, memory, key_dim, value_dim, bias, *others, context=context, **options
        )
        return mtf.transpose(result, wanted) if kind else result

    def _write(self, name: str, new: Any) -> Any:
        old = self._features[name]
        written = Scattered(old, mtf.cast(new, old.dtype), self._targets, self.kv_slots).result
        self._written[name] = written
        return mtf.cast(written, new.dtype)

    def _by_kv_slot(self, bias: Any, positions: Any) -> Any:
        """Turns a layer's bias for each position into one for each KV slot."""
        if not self._has_beams:
            return mtf.rename_dimension(bias, positions.name, KV_SLOT)
        bias = take(bias, self._written[_PLACES], positions, [self._batch])
        return bias + transformer_internals.mask_as_bias(self._features["visible"], bias.dtype)

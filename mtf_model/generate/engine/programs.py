"""A model's prefill and step, compiled in the shapes that have been needed, and what they cost."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from mesh_tensorflow.transformer import transformer_layers

from mtf_model.backends.interface import Runtime
from mtf_model.backends.xla.resident import Run
from mtf_model.backends.xla.runtime import XlaRuntime
from mtf_model.config import selectors
from mtf_model.generate.engine.shapes import Catalog, PrefillShape, StepShape
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.decoding import steps
from mtf_model.models.decoding.steps import BATCH, BEAM, CELL, LOGITS, MEMORY, UndrivableError
from mtf_model.models.network import decoder_of
from mtf_model.models.program import FeatureSpec, Signature, TracedGraph, Variables, trace
from mtf_model.models.weights import Weights, fitted
from mtf_model.tokenizers.vocabularies import EOS_ID

Compiled = Callable[[Weights], Run]

# Rough rates of one processor core. They serve only to weigh shapes against each other.
_WEIGHTS_A_SECOND, _BYTES_A_SECOND, _SECONDS_A_CALL = 8e10, 1.2e10, 3e-4
_SPEED_OF_INT8, _SPEED_OF_AN_ACCELERATOR = 2.5, 200
# Reading the weights takes as long as multiplying this many rows by them.
_ROWS_OF_READING = 8
# A cell that attention does not read still needs a mask, at this share of the cost.
_SHARE_OF_MASKS = 0.02
_MAX_BEAM_SIZES = 8
_PLAIN_LAYERS = (
    transformer_layers.SelfAttention.call,
    transformer_layers.EncDecAttention.call,
    transformer_layers.DenseReluDense.call,
)


def programs_of(model: LoadedModel) -> "Programs":
    """Returns the programs that are kept with a loaded model."""
    return model.programs.kept(model.spec, model.spec.network, functools.partial(Programs, model))


class Programs:
    """What all engines of one network share. Use its catalogs only while holding `lock`.

    Attributes:
        positions: The size of the decoder's table of positions, if it has one.
        vocab: The number of logits.
        end_ids: The tokens that end a sequence.
        reads_ahead: Whether a prompt's tokens attend to later ones.
        can_go_back: Whether the KV cache is all the state, so that tokens can be taken back.
        spare: The number of positions that a prefill needs after the prompt.
        read_live: The arrays of keys and values, if attention stops at their last live cell. Until
            a step has been built, this is a guess from the prefill.
    """

    def __init__(self, model: LoadedModel, runtime: Runtime) -> None:
        assert isinstance(runtime, XlaRuntime)
        self._spec, self._network = model.spec, model.spec.network
        self.resident, self.lanes = runtime.resident(), runtime.batches_at_once
        self.lock = threading.RLock()
        self.prefills = Catalog(self._compile_prefill)
        self.steps = functools.lru_cache(_MAX_BEAM_SIZES)(self._catalog_of_steps)

        bindings, options = self._network.bindings, self._network.options[-1]
        with bindings.blamed_for("The model"):
            decoder = decoder_of(self._network.build())
        self._is_ensemble = decoder.ensemble_dim is not None
        self._is_plain = all(map(_is_plain, getattr(decoder.layer_stack, "layers", [None])))
        self._never_ends = bool(bindings.take(selectors.SAMPLE, "never_end"))
        self.positions = decoder.max_length_dim.size if decoder.max_length_dim else None
        self.vocab: int = decoder.output_vocab_dim.size
        self.continues_prompts = self._network.continues_prompts
        self.start_ids: list[int] = [options.start_token] if options.attend_to_start else []
        self.end_ids = (EOS_ID, *options.end_tokens)
        self.reads_ahead = bool(decoder.input_full_attention)
        self.can_go_back = self._is_plain and not options.token_types
        self.spare = int(self.continues_prompts and (self.reads_ahead or not self.can_go_back))

        plan = self._spec.plan
        self._speed = 1 if plan.platform == "cpu" else _SPEED_OF_AN_ACCELERATOR * plan.mesh.size
        self._state: Signature = {}
        self._variables: Variables = {}
        self._bytes: dict[str, int] = {}
        self._seconds_a_token = 0.0
        self.read_live: frozenset[str] = frozenset()
        self._has_a_step = False
        self._last_fitted: tuple[Weights, Weights] | None = None

    @functools.cached_property
    def obstacle(self) -> str | None:
        """What in the network keeps the engine from driving it. Unusual layers are tried."""
        if self._is_ensemble:
            return "an ensemble is decoded inside its graph"
        if self._is_plain:
            return None
        rows, length = self._spec.plan.mesh.replicas, self._spec.plan.lengths.inputs
        length = min(length, self.positions or length)
        try:
            with self.lock:
                self._traced_prefill(PrefillShape(rows, length))
                self._traced_step(1, False, StepShape(rows, length, length))
        except UndrivableError as error:
            return str(error)
        return None

    def fitted(self, weights: Weights) -> Weights:
        """Returns the weights as the programs read them. A prefill must have been compiled."""
        last = self._last_fitted
        if last is None or last[0] is not weights:
            last = self._last_fitted = (weights, fitted(self._variables, weights, 0))
        return last[1]

    def state_signature(self, width: int, shape: StepShape) -> Signature:
        """Returns the arrays that are kept between steps. A prefill must have been compiled."""
        logits = FeatureSpec(
            ((BATCH, shape.slots), (BEAM, width), ("vocab", self.vocab)), "float32"
        )
        return {**steps.state_signature(self._state, _sizes(width, shape)), LOGITS: logits}

    def state_bytes(self, shape: StepShape) -> int:
        """Returns the size of the keys and values."""
        each = self._bytes
        return shape.slots * (shape.memory * each.get(MEMORY, 0) + shape.cells * each.get(CELL, 0))

    def reading_seconds(self, shape: StepShape) -> float:
        return self.state_bytes(shape) / _BYTES_A_SECOND / self._speed

    def step_seconds(self, width: int, shape: StepShape) -> float:
        share = _SHARE_OF_MASKS if self.read_live else 1
        return self.call_seconds(shape.slots * width) + share * self.reading_seconds(shape)

    def call_seconds(self, tokens: int) -> float:
        return _SECONDS_A_CALL + (tokens + _ROWS_OF_READING) * self._seconds_a_token

    def _compile_prefill(self, shape: PrefillShape) -> Compiled:
        return self.resident.compile(self._traced_prefill(shape))

    def _traced_prefill(self, shape: PrefillShape) -> TracedGraph:
        inputs = FeatureSpec(((BATCH, shape.rows), ("length", shape.length)))
        spec = self._spec.with_hardware(long_rows=shape.length > LONGEST_DENSE_ROW)
        built = trace(steps.Prefill(spec.network), {"inputs": inputs})
        self._state, self._variables = built.built.signature, built.variables
        if self._is_plain and not self._has_a_step and self.resident.live_attentions(built):
            self.read_live = steps.keys_and_values(self._state)
        one_of_each = steps.state_signature(self._state, _sizes(1, StepShape(1, 1, 1))).values()
        self._bytes = {
            name: sum(_size_in_bytes(s) for s in one_of_each if name in dict(s.dimensions))
            for name in (MEMORY, CELL)
        }
        speed = self._speed * (_SPEED_OF_INT8 if self._spec.settings.quantize else 1)
        weights = sum(variable.size for variable in built.variables.values())
        self._seconds_a_token = weights / _WEIGHTS_A_SECOND / speed
        return built

    def _catalog_of_steps(self, width: int, has_beams: bool) -> Catalog[StepShape, Compiled]:
        def compile_step(shape: StepShape) -> Compiled:
            built = self._traced_step(width, has_beams, shape)
            return self.resident.compile(built, self.state_signature(width, shape))

        return Catalog(compile_step)

    def _traced_step(self, width: int, has_beams: bool, shape: StepShape) -> TracedGraph:
        step = steps.Step(self._network, has_beams, self._never_ends and not has_beams)
        signature = {
            **self.state_signature(width, shape),
            **step.fed_signature(_sizes(width, shape)),
        }
        built = trace(step, signature)
        if any(isinstance(operation, steps.Absent) for operation, _ in built.operations):
            raise UndrivableError("a layer reads the encoder's output or its KV cache directly")
        arrays = steps.keys_and_values(self._state)
        # An unusual layer might mix rows, as experts do, and so spread an empty slot's garbage.
        is_live = self._is_plain and 2 * self.resident.live_attentions(built) == len(arrays)
        self.read_live, self._has_a_step = arrays if is_live else frozenset(), True
        return built


def _sizes(width: int, shape: StepShape) -> dict[str, int]:
    return {BATCH: shape.slots, BEAM: width, MEMORY: shape.memory, CELL: shape.cells}


def _size_in_bytes(spec: FeatureSpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def _is_plain(layer: Any) -> bool:
    """Whether a layer is one of Mesh TensorFlow's usual ones, and attends in the usual way."""
    unusual = ("shared_kv", "attention_func", "use_hyperprompt")
    if isinstance(layer, transformer_layers.EncDecAttention) and layer.relative_attention_type:
        return False
    is_usual = not any(getattr(layer, name, None) for name in unusual)
    return is_usual and getattr(type(layer), "call", None) in _PLAIN_LAYERS

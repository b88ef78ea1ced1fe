"""Runs the model for a running batch: its prefills, its decoding steps, and its KV cache."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from mesh_tensorflow.transformer import transformer_layers

from mtf_model.backends.interface import Runtime
from mtf_model.backends.xla.executor import Run, State
from mtf_model.backends.xla.runtime import XlaRuntime
from mtf_model.config import selectors
from mtf_model.generate import buckets
from mtf_model.generate.buckets import Background, BucketCache, PrefillShape, StepShape
from mtf_model.generate.sampling_params import MAX_LOG_PROBS
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.loader import batching
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.decoding import steps
from mtf_model.models.decoding.steps import (
    BATCH,
    BEAM,
    KV_SLOT,
    LOGITS,
    MEMORY,
    NORMALIZERS,
    UndrivableError,
)
from mtf_model.models.network import decoder_of
from mtf_model.models.program import Batch, FeatureSpec, Signature, TracedGraph, Variables, trace
from mtf_model.models.score import keeps_examples_apart
from mtf_model.models.weights import Weights, fitted
from mtf_model.tokenizers.vocabularies import EOS_ID

_TOKENS_OF_A_PREFILL = {"cpu": 1024}
_TOKENS_OF_AN_ACCELERATORS_PREFILL = 8192
# A prefill of shorter rows is small, or else runs beside another batch's step on the other cores.
_LONGEST_SHORT_PREFILL = 256
# A server's streams wait for one chunk of a prompt at a time.
_CHUNKS_IN_A_PREFILL = 16
# A server's long shapes have this length, or twice or four times this, and so on.
_SHORTEST_LONG_SHAPE = 512
# Moving to a smaller shape takes as long as reading the state this many times.
_READS_IN_A_MOVE = 6

# A function that returns a prefill's arrays, and an input's row in them. The first call of the
# function may run the prefill.
Prefilled = tuple[Callable[[], State], int]
_Executable = Callable[[Weights], Run]
_Shape = TypeVar("_Shape", PrefillShape, StepShape)

# Rough rates of one processor core. They serve only to weigh shapes against each other.
_WEIGHTS_A_SECOND, _BYTES_A_SECOND, _SECONDS_A_CALL = 8e10, 1.2e10, 3e-4
_SPEED_OF_INT8, _SPEED_OF_AN_ACCELERATOR = 2.5, 200
# Reading the weights takes as long as multiplying this many rows by them.
_ROWS_OF_READING = 8
# A KV slot that attention does not read still needs a mask, at this share of the cost.
_SHARE_OF_MASKS = 0.02
# Padding that products skip still passes through the other operations, at this share of the cost.
_SHARE_OF_PADDING = 0.3
_MAX_BEAM_SIZES = 8
_PLAIN_LAYERS = (
    transformer_layers.SelfAttention.call,
    transformer_layers.EncDecAttention.call,
    transformer_layers.DenseReluDense.call,
)


class ModelRunner:
    """Holds one running batch's KV cache on the devices, and runs the model on it.

    Each method decides at once, and queues what the devices must do until `execute` is called. So
    one thread can make all the decisions, while other threads wait for the devices.

    Attributes:
        shape: The shape of the KV cache, which is None before the first step.
        free_bytes: What an accelerator had free once the weights were loaded, and until then None.
    """

    def __init__(
        self,
        model: LoadedModel,
        max_slots: int,
        width: int,
        has_beams: bool,
        background: Background | None = None,
        is_repeatable: bool = False,
    ) -> None:
        """Each slot holds one request, in `width` rows. With `has_beams`, those rows are beams.

        With a `background` to compile on, no call waits for a tighter shape. The methods that ask
        whether a shape is ready need one, and have the shape compiled there if it is not.

        If it `is_repeatable`, a shape depends only on the sequences, and not on what is compiled.
        """
        self._background, self._is_repeatable = background, is_repeatable
        self._model, self.max_slots, self.width, self.has_beams = model, max_slots, width, has_beams
        self.compiled, self.plan = compiled_model_of(model), model.spec.plan
        self.shape: StepShape | None = None
        self._state: State = {}
        self._work: list[Callable[[], object]] = []
        self._wasted = 0.0
        self.free_bytes: int | None = None
        # A cached method would make a cycle, and the KV cache would wait for the garbage collector.
        fit = functools.partial(self.compiled.fitted, model.weights)
        self._runs = functools.lru_cache(8)(lambda executable: executable(fit()))

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    def execute(self) -> None:
        work, self._work = self._work, []
        for each in work:
            each()

    def release(self) -> None:
        """Leaves the KV cache to a later batch. A server gives the memory back instead."""
        if not self._background:
            names = self._state.keys() & self._uninitialized
            self.compiled.spare_caches.append({name: self._state[name] for name in names})
        self._state, self.shape = {}, None

    def prefill(self, inputs: Sequence[np.ndarray], later: Iterable[int]) -> list[Prefilled]:
        """Prefills as many of the first inputs as suit a call. `later` has all waiting lengths."""
        compiled, replicas = self.compiled, self.plan.mesh.replicas
        count = longest = 0
        for ids in inputs:
            if count >= self.prefill_rows(max(longest, len(ids))):
                break
            count, longest = count + 1, max(longest, len(ids))
        longest += compiled.prefill_margin

        def seconds(shape: PrefillShape) -> float:
            calls = count / min(count, shape.rows) if shape.length >= longest else math.inf
            return calls * compiled.call_seconds(shape.rows * shape.length)

        def shape_for(length: int, first_rows: int) -> PrefillShape:
            rows = buckets.grown(first_rows, 4, count, self.prefill_rows(length))
            return PrefillShape(rows if count > replicas else replicas, length)

        tight = shape_for(buckets.padded(longest, self.longest_prefill), replicas)
        roomy = shape_for(batching.rounded_up(longest, self.longest_prefill), 16 * replicas)
        alike = sum(buckets.padded(n + compiled.prefill_margin) == tight.length for n in later)
        with compiled.lock:
            if self._is_repeatable:
                shape = roomy._replace(rows=replicas)
            else:
                calls = max(1, alike / count)
                shape = compiled.prefills.choose(tight, roomy, seconds, calls, self._background)
            run = self._bound(compiled.prefills.get(shape))
        self._model.programs.announce(self._model.spec)
        batch = np.zeros(shape, np.int32)
        for row, ids in zip(batch, inputs[:count], strict=False):
            row[: len(ids)] = ids
        # Offline, a prefill runs only as its rows are inserted, so few are held at once. A server
        # limits the prefills between two steps, and so must not let them pile up.
        state = functools.cache(lambda: run({}, {"inputs": batch}))
        if self._background:
            self._work.append(state)
        return [(state, row) for row in range(min(count, shape.rows))]

    def is_ready_to_prefill(self, length: int) -> bool:
        length += self.compiled.prefill_margin
        rounded = batching.rounded_up(length, self.longest_prefill)
        wanted = PrefillShape(self.plan.mesh.replicas, rounded)
        return bool(self._ready(self.compiled.prefills, lambda s: s.length >= length, wanted))

    def is_ready_to_step(self, needed: StepShape) -> bool:
        """A new shape has slots to spare, or else the next request would need another."""
        slots = max(needed.slots, batching.few_rows(self.plan))
        _, wanted = self.step_shapes(needed._replace(slots=slots), _long(needed.kv_length))
        with self.compiled.lock:
            cache = self.compiled.steps(self.width, self.has_beams)
        return bool(self._ready(cache, lambda shape: shape.holds(needed), wanted))

    def ready_for_chunks(self, length: int) -> StepShape | None:
        """Returns the shape to read a prompt in: its own, or a longer one until that is ready."""
        wanted, chunks = self.chunks_shape(length), self.compiled.chunks
        own = self._ready(chunks, lambda shape: shape == wanted, wanted)
        return own or self._ready(chunks, lambda shape: shape.holds(wanted), wanted)

    def _ready(
        self,
        cache: BucketCache[_Shape, _Executable],
        fits: Callable[[_Shape], bool],
        wanted: _Shape,
    ) -> _Shape | None:
        assert self._background is not None
        with self.compiled.lock:
            return cache.ready(fits, wanted, self._background)

    def chunks_shape(self, length: int) -> StepShape:
        """Only the first slot is used. A mesh needs one for each replica."""
        kv_length = buckets.padded(_long(length), self.compiled.positions)
        return StepShape(self.plan.mesh.replicas, 0, kv_length)

    def begin_chunks(self, shape: StepShape, cached: State) -> State:
        """Returns the state for `prefill_chunk`, which begins as a copy of any `cached` one."""
        executor, state = self.compiled.executor, State()

        def allocate() -> None:
            for name, spec in self.compiled.chunks_signature(shape).items():
                state[name] = executor.zeros(spec, name in self._uninitialized)
            if cached:
                state.update(executor.copy_rows(state, cached, [0], [0], self._uninitialized))

        self._work.append(allocate)
        return state

    def prefill_chunk(self, state: State, shape: StepShape, ids: np.ndarray, start: int) -> None:
        """Reads ids into the KV slots from `start`. Padding, at -1, reads and writes no slot."""
        rows = (shape.slots, self.compiled.chunk_length)
        tokens, positions = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        tokens[0, : len(ids)] = ids
        positions[0, : len(ids)] = start + np.arange(len(ids))
        with self.compiled.lock:
            run = self._bound(self.compiled.chunks.get(shape))

        def read() -> None:
            state.update(run(state, {"tokens": tokens, "positions": positions}))
            # Unless this waits, all of a prompt's chunks may be queued before another's step.
            next(iter(state.values())).block_until_ready()

        self._work.append(read)

    def end_chunks(self, state: State, shape: StepShape, length: int) -> Prefilled:
        """Returns what `prefill` would for a prompt of `length` tokens, which `state` begins with.

        Besides its KV cache, a model that can be read in chunks keeps at most the prompt's length.
        """
        signature, whole = self.compiled.chunks_signature(shape), State()
        lengths = {name: spec for name, spec in signature.items() if BEAM in dict(spec.dimensions)}

        def add_the_length() -> None:
            zeros = self.compiled.executor.zeros
            whole.update(state, **{name: zeros(spec) + length for name, spec in lengths.items()})

        self._work.append(add_the_length)
        return lambda: whole, 0

    @property
    def longest_prefill(self) -> int:
        compiled, longest = self.compiled, self.plan.lengths.inputs
        if not compiled.continues_prompts:
            return longest
        return buckets.padded(longest + compiled.prefill_margin, compiled.positions)

    @property
    def longest_read_whole(self) -> int:
        """The longest input that a server prefills in one call, and not in chunks."""
        compiled, longest = self.compiled, self.longest_prefill
        return min(longest, 2 * compiled.chunk_length) if compiled.reads_in_chunks else longest

    def prefill_rows(self, length: int) -> int:
        """Returns the most inputs of a length that are prefilled together."""
        replicas = self.plan.mesh.replicas
        rows = max(1, self.compiled.prefill_tokens // buckets.padded(length))
        return min(self.max_slots, replicas * rows)

    def fit(self, needed: StepShape, expected_length: int, kept: Sequence[int]) -> Sequence[int]:
        """Chooses the next step's shape, and returns the new place of each slot in `kept`."""
        compiled, width = self.compiled, self.width

        def seconds(shape: StepShape) -> float:
            return compiled.step_seconds(width, shape) if shape.holds(needed) else math.inf

        tight, roomy = self.step_shapes(needed, expected_length)
        if self._background and compiled.read_live and compiled.continues_prompts:
            # Conversations keep growing, and a compile for each rung would cost more than masks do.
            tight, roomy = self.step_shapes(needed._replace(kv_length=_long(roomy.kv_length)), 0)
        with compiled.lock:
            cache = compiled.steps(width, self.has_beams)
            if self._is_repeatable:
                inputs, targets = self.plan.lengths.inputs, self.plan.lengths.targets
                longest = max(needed.kv_length, targets + inputs * compiled.continues_prompts)
                _, shape = self.step_shapes(needed._replace(encoder_length=inputs), longest)
            else:
                shape = cache.choose(tight, roomy, seconds, background=self._background)
            cache.get(shape)  # A new shape stays on offer, even if the state does not move yet.
        old = self.shape
        if old is not None and old.holds(needed):
            loss = seconds(old) - seconds(shape)
            self._wasted = self._wasted + loss if loss > 0 else 0.0
            # Live attention skips unused KV slots, so a long cache is cheaper kept than regrown.
            shrinks = compiled.read_live and shape.slots == old.slots
            read = compiled.reading_seconds(old if shrinks else shape)
            if self._wasted <= _READS_IN_A_MOVE * read:
                return kept
        moved = kept if old and old.slots == shape.slots else range(len(kept))
        self.shape, self._wasted = shape, 0.0
        signature = compiled.state_signature(width, shape)

        def move() -> None:
            executor, state = compiled.executor, self._state
            spare = compiled.spare_cache() if not state else {}
            # One array at a time, so that the devices never hold two whole caches.
            for name, spec in signature.items():
                if name not in state or state[name].shape != spec.shape:
                    is_unset, array = name in self._uninitialized, spare.pop(name, None)
                    if array is None or array.shape != spec.shape or not is_unset:
                        array = executor.zeros(spec, is_unset)
                    new = {name: array}
                    if kept and name != LOGITS:
                        new = executor.copy_rows(new, state, kept, moved, self._uninitialized)
                    state.update(new)

        self._work.append(move)
        return moved

    def step_shapes(self, needed: StepShape, expected_length: int) -> tuple[StepShape, StepShape]:
        """Returns the tightest shape for some sequences, and a shape that they could grow in."""
        replicas, longest = self.plan.mesh.replicas, self.plan.lengths.inputs
        max_kv_length = None if self.has_beams else self.compiled.positions
        tight = StepShape(
            buckets.grown(replicas, 2, needed.slots, self.max_slots),
            buckets.padded(needed.encoder_length, longest),
            buckets.padded(needed.kv_length, max_kv_length),
        )
        few = batching.few_rows(self.plan) if needed.slots > replicas else replicas
        roomy = StepShape(
            buckets.grown(few, 2, needed.slots, self.max_slots),
            batching.rounded_up(needed.encoder_length, longest),
            buckets.padded(max(needed.kv_length, expected_length), max_kv_length),
        )
        if self.compiled.continues_prompts:
            return tight._replace(encoder_length=0), roomy._replace(encoder_length=0)
        return tight, roomy

    def insert(self, entering: Mapping[int, Prefilled], lengths: Mapping[int, int]) -> None:
        """Copies the prefilled state of new requests into their slots, for inputs of `lengths`."""
        by_prefill: dict[Callable[[], State], tuple[list[int], list[int]]] = {}
        for slot, (source, row) in entering.items():
            rows, slots = by_prefill.setdefault(source, ([], []))
            rows.append(row)
            slots.append(slot)

        def copy() -> None:
            while by_prefill:
                source, (rows, slots) = by_prefill.popitem()
                # A prefill may have a position after the input, and an empty input needs one key.
                keys = [lengths[slot] + 1 for slot in slots]
                self._state = self.compiled.executor.copy_rows(
                    self._state, source(), rows, slots, self._uninitialized, keys
                )

        self._work.append(copy)

    def step(self, feed: Callable[[], Batch], sample: Callable[[Any, Any], None]) -> None:
        """Queues a step on what `feed` returns. `sample` gets its logits, and any normalizers."""
        assert self.shape is not None
        with self.compiled.lock:
            run = self._bound(self.compiled.steps(self.width, self.has_beams).get(self.shape))

        def take_step() -> None:
            self._state = run(self._state, feed())
            sample(self._state[LOGITS], self._state.get(NORMALIZERS))

        self._work.append(take_step)

    @property
    def _uninitialized(self) -> Collection[str]:
        """The arrays whose unused KV slots may hold garbage, since no attention reads those.

        Speculative decoding has none, since a row without a draft token attends to every KV slot.
        """
        return self.compiled.read_live if self.has_beams or self.width == 1 else ()

    def _bound(self, executable: _Executable) -> Run:
        run = self._runs(executable)
        if self.free_bytes is None:
            self.free_bytes = self.compiled.executor.free_bytes()
        return run


def _long(length: int) -> int:
    return batching.on_the_ladder(length, 1, _SHORTEST_LONG_SHAPE)


def compiled_model_of(model: LoadedModel) -> "CompiledModel":
    """Returns the `CompiledModel` that is kept with a loaded model."""
    return model.programs.kept(
        model.spec, model.spec.network, functools.partial(CompiledModel, model)
    )


class CompiledModel:
    """A network's prefill and step, compiled in each shape that was needed, and their costs.

    All engines of one network share this. Use `prefills`, `chunks` and `steps` only while holding
    `lock`.

    Attributes:
        threads: The thread pool that executes the running batches of all engines. It is shared,
            since glibc gives each new thread a heap that keeps its freed memory.
        positions: The size of the decoder's table of positions, if it has one.
        vocab: The number of logits.
        end_ids: The tokens that end a sequence.
        reads_ahead: Whether a prompt's tokens attend to later ones.
        can_roll_back: Whether the KV cache is all the state, so that a rejected draft token can be
            overwritten.
        prefill_margin: The number of positions that a prefill needs after the prompt.
        prefill_tokens: The most tokens that a replica prefills in one call, of several inputs.
        reads_in_chunks: Whether a prompt can be read `chunk_length` tokens at a time.
        read_live: The arrays of keys and values that are read by live attention, which stops at the
            last KV slot in use. Until a step has been traced, this is predicted from the prefill.
        spare_caches: The KV caches of the last batches that ended, which later batches reuse.
            Allocating new ones would cause page faults, and fragment the heap.
    """

    def __init__(self, model: LoadedModel, runtime: Runtime) -> None:
        assert isinstance(runtime, XlaRuntime)
        self._spec, self._network = model.spec, model.spec.network
        self.executor, self.max_batches = runtime.executor(), runtime.batches_at_once
        self.lock = threading.RLock()
        self.threads = concurrent.futures.ThreadPoolExecutor(self.max_batches)
        self._seconds_to_compile = buckets.seconds_to_compile(model.spec.plan.platform)
        self.prefills = BucketCache(self._compile_prefill, self._seconds_to_compile)
        self.chunks = BucketCache(self._compile_chunk, self._seconds_to_compile)
        self.steps = functools.lru_cache(_MAX_BEAM_SIZES)(self._cache_of_steps)

        bindings, options = self._network.bindings, self._network.options[-1]
        with bindings.blamed_for("The model"):
            decoder = decoder_of(self._network.build())
        self._is_ensemble = decoder.ensemble_dim is not None
        self._is_plain = all(map(_is_plain, getattr(decoder.layer_stack, "layers", [None])))
        self._skips_padding = self._is_plain and keeps_examples_apart(self._network)
        self._never_ends = bool(bindings.take(selectors.SAMPLE, "never_end"))
        self.positions = decoder.max_length_dim.size if decoder.max_length_dim else None
        self.vocab: int = decoder.output_vocab_dim.size
        self.continues_prompts = self._network.continues_prompts
        self.start_ids: list[int] = [options.start_token] if options.attend_to_start else []
        self.end_ids = (EOS_ID, *options.end_tokens)
        self.reads_ahead = bool(decoder.input_full_attention)
        self.can_roll_back = self._is_plain and not options.token_types
        self.prefill_margin = int(
            self.continues_prompts and (self.reads_ahead or not self.can_roll_back)
        )

        self.reads_in_chunks = self.continues_prompts and not self.prefill_margin

        plan = self._spec.plan
        self.is_asynchronous = plan.is_asynchronous
        self.prefill_tokens = _TOKENS_OF_A_PREFILL.get(
            plan.platform, _TOKENS_OF_AN_ACCELERATORS_PREFILL
        )
        self.chunk_length = self.prefill_tokens // _CHUNKS_IN_A_PREFILL
        self._speed = 1 if plan.platform == "cpu" else _SPEED_OF_AN_ACCELERATOR * plan.mesh.size
        self._state: Signature = {}
        self._variables: Variables = {}
        self._bytes: dict[str, int] = {}
        self._seconds_a_token = 0.0
        self.read_live: frozenset[str] = frozenset()
        self.spare_caches = collections.deque[State](maxlen=self.max_batches)
        self._has_a_step = False
        self._last_fitted: tuple[Weights, Weights] | None = None

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the engine cannot drive the network, or None. Unusual layers are traced to see."""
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

    def spare_cache(self) -> State:
        """Takes one of `spare_caches`, or else returns no arrays."""
        with contextlib.suppress(IndexError):  # Another batch's thread may take the last.
            return self.spare_caches.pop()
        return {}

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

    def chunks_signature(self, shape: StepShape) -> Signature:
        return steps.state_signature(self._state, _sizes(self.chunk_length, shape))

    def warm_up_sampler(self, width: int, has_beams: bool, shape: StepShape) -> None:
        logits = self.executor.zeros(self.state_signature(width, shape)[LOGITS])
        candidates = width * (1 + len(self.end_ids)) if has_beams else 1
        self.executor.kernels.warm_up(logits, candidates, MAX_LOG_PROBS, not has_beams)

    def state_bytes(self, shape: StepShape) -> int:
        """Returns the size of the KV cache."""
        each = self._bytes
        return shape.slots * (
            shape.encoder_length * each.get(MEMORY, 0) + shape.kv_length * each.get(KV_SLOT, 0)
        )

    def reading_seconds(self, shape: StepShape) -> float:
        return self.state_bytes(shape) / _BYTES_A_SECOND / self._speed

    def step_seconds(self, width: int, shape: StepShape) -> float:
        share = _SHARE_OF_MASKS if self.read_live else 1
        return self.call_seconds(shape.slots * width) + share * self.reading_seconds(shape)

    def call_seconds(self, tokens: int) -> float:
        """Returns the time that depends on a call's shape, which has room for so many tokens."""
        share = _SHARE_OF_PADDING if self.read_live and self._skips_padding else 1
        return _SECONDS_A_CALL + (share * tokens + _ROWS_OF_READING) * self._seconds_a_token

    def _compile_prefill(self, shape: PrefillShape) -> _Executable:
        traced = self._traced_prefill(shape)
        return self.executor.compile(traced, has_long_rows=shape.length > _LONGEST_SHORT_PREFILL)

    def _traced_prefill(self, shape: PrefillShape) -> TracedGraph:
        inputs = FeatureSpec(((BATCH, shape.rows), ("length", shape.length)))
        spec = self._spec.with_hardware(long_rows=shape.length > LONGEST_DENSE_ROW)
        skips = self._skips_padding and not self.prefill_margin
        prefill = steps.Prefill(spec.network, self.executor.kv_cache_dtype, skips)
        built = trace(prefill, {"inputs": inputs})
        self._state, self._variables = built.built.signature, built.variables
        if self._is_plain and not self._has_a_step and self.executor.live_attentions(built):
            self.read_live = steps.keys_and_values(self._state)
        one_of_each = steps.state_signature(self._state, _sizes(1, StepShape(1, 1, 1))).values()
        self._bytes = {
            name: sum(_size_in_bytes(s) for s in one_of_each if name in dict(s.dimensions))
            for name in (MEMORY, KV_SLOT)
        }
        speed = self._speed * (_SPEED_OF_INT8 if self._spec.settings.quantize else 1)
        weights = sum(variable.size for variable in built.variables.values())
        self._seconds_a_token = weights / _WEIGHTS_A_SECOND / speed
        return built

    def _compile_chunk(self, shape: StepShape) -> _Executable:
        program = steps.PrefillChunk(self._network, skips_padding=self._skips_padding)
        state = self.chunks_signature(shape)
        fed = program.fed_signature(_sizes(self.chunk_length, shape))
        return self.executor.compile(trace(program, {**state, **fed}), state)

    def _cache_of_steps(self, width: int, has_beams: bool) -> BucketCache[StepShape, _Executable]:
        def compile_step(shape: StepShape) -> _Executable:
            built = self._traced_step(width, has_beams, shape)
            return self.executor.compile(built, self.state_signature(width, shape))

        warm_up = functools.partial(self.warm_up_sampler, width, has_beams)
        return BucketCache(compile_step, self._seconds_to_compile, warm_up)

    def _traced_step(self, width: int, has_beams: bool, shape: StepShape) -> TracedGraph:
        never_ends = self._never_ends and not has_beams
        step = steps.Step(self._network, has_beams, never_ends, self._skips_padding)
        signature = {
            **self.state_signature(width, shape),
            **step.fed_signature(_sizes(width, shape)),
        }
        built = trace(step, signature)
        if any(isinstance(operation, steps.Absent) for operation, _ in built.operations):
            raise UndrivableError("a layer reads the encoder's output or its KV cache directly")
        arrays = steps.keys_and_values(self._state)
        # An unusual layer might mix rows, as experts do, and so spread an empty slot's garbage.
        is_live = self._is_plain and 2 * self.executor.live_attentions(built) == len(arrays)
        self.read_live, self._has_a_step = arrays if is_live else frozenset(), True
        return built


def _sizes(width: int, shape: StepShape) -> dict[str, int]:
    return {BATCH: shape.slots, BEAM: width, MEMORY: shape.encoder_length, KV_SLOT: shape.kv_length}


def _size_in_bytes(spec: FeatureSpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def _is_plain(layer: Any) -> bool:
    """Whether a layer is one of Mesh TensorFlow's usual ones, and attends in the usual way."""
    unusual = ("shared_kv", "attention_func", "use_hyperprompt")
    if isinstance(layer, transformer_layers.EncDecAttention) and layer.relative_attention_type:
        return False
    is_usual = not any(getattr(layer, name, None) for name in unusual)
    return is_usual and getattr(type(layer), "call", None) in _PLAIN_LAYERS

"""The rules for Mesh TensorFlow's while loop, and for our loop over chunks."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from mtf_model.backends.xla.lowering import primitives, tf_pieces, tracing
from mtf_model.backends.xla.lowering.nodes import Call, Function, Type, Value, While, digest
from mtf_model.backends.xla.lowering.translation import COUNTER, Translation, type_of
from mtf_model.layers import mesh_internals


def while_loop(translation: Translation, operation: Any) -> Sequence[Value]:
    """Adds a loop whose state is the iteration, the operation's own state, and the sums."""
    condition, body, most_iterations = mesh_internals.while_loop_parts(operation)
    add, count = translation.add, len(body.inputs)
    types = [COUNTER, *map(type_of, body.outputs)]
    first = [translation.constant(0, "int32"), *(translation.values[x] for x in operation.inputs)]
    for total in types[len(first) :]:
        first += add(primitives.broadcast, (), [translation.constant(0, total.dtype)], [total])

    def run(block: mesh_internals.Block, state: Sequence[Value]) -> list[Value]:
        translation.values.update(zip(block.inputs, state[1:], strict=False))
        translation.run(block.operations)
        return [translation.values[y] for y in block.outputs]

    def binary(name: str, x: Any, y: Any, result: Type) -> Value:
        return add(primitives.elementwise, (name,), [x, y], [result])[0]

    state = [Value(t) for t in types]
    with translation.in_a_loop(state[0]):
        (goes_on,) = run(condition, state)
        if most_iterations is not None:
            limit = tf_pieces.scalar(translation, most_iterations, "int32")
            is_early = binary("less", state[0], limit, goes_on.type)
            goes_on = binary("logical_and", goes_on, is_early, goes_on.type)
        test = translation.function(state, [goes_on])

    state = [Value(t, is_state=n > count) for n, t in enumerate(types)]
    with translation.in_a_loop(state[0]):
        following = run(body, state)[:count]
        totals = state[1 + count :]
        sums = [
            binary("add", part, total, total.type)
            for part, total in zip(body.outputs[count:], totals, strict=True)
        ]
        iteration = binary("add", state[0], translation.constant(1, "int32"), COUNTER)
        updates = dict(zip(sums, totals, strict=True))
        step = translation.function(state, [iteration, *following, *sums], updates)
    translation.nodes.append(While(first, test, step, translation.is_backward))
    return translation.nodes[-1].outputs[1:]


def fixed_loop(translation: Translation, operation: Any) -> Sequence[Value]:
    arguments = [Value(type_of(placeholder)) for placeholder in operation.placeholders]
    with translation.in_a_loop():
        translation.values.update(zip(operation.placeholders, arguments, strict=True))
        translation.run(operation.body)
        body = translation.function(arguments, [translation.values[y] for y in operation.results])
    others = body.free_values()
    closed = _Body(Function([*arguments, *others], body.nodes, body.results))
    inputs = [*operation.inputs, *others]
    return translation.add(_over_chunks, (closed, operation.chunks), inputs, operation.outputs)


class _Body:
    """Wraps a function so that it can be a call's setting. Two are equal if their digests are."""

    def __init__(self, function: Function) -> None:
        self.function, self._digest = function, digest(function)

    def __repr__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self._digest)


def _over_chunks(call: Call, body: _Body, chunks: Any, *arrays: Any) -> Any:
    in_chunks = {n: arrays[n] for n, t in enumerate(call.inputs) if chunks in t.dims}

    def step(sums: list[Any], chunk: dict[int, Any]) -> tuple[list[Any], Any]:
        arguments = [chunk.get(n, whole) for n, whole in enumerate(arrays)]
        first, *parts = tracing.call(body.function, arguments)
        return [s + part.astype("float32") for s, part in zip(sums, parts, strict=True)], first

    summed = call.outputs[1:]
    zeros = [primitives.zeros(Type(t.dims, "float32")) for t in summed]
    sums, stacked = lax.scan(step, zeros, in_chunks)
    return [stacked, *(s.astype(t.dtype) for s, t in zip(sums, summed, strict=True))]

"""Runs a function's nodes on JAX's arrays.

A scan takes its weights from stacks, with a row for each block, and writes their updates back into
the same rows. So a value is either an array of its own or a row of a stack.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.jax_arrays import JaxArrays
from mtf_model.backends.xla.lowering.nodes import Function, Value, While
from mtf_model.backends.xla.lowering.repeats import Repeat, stacks_for

# The operations in a scan have this in their names, followed by its number of turns.
SCAN_SCOPE = "scan_of_"


@dataclasses.dataclass(eq=False)
class _Stack:
    array: Any
    members: Sequence[Value]


_Rows = tuple[_Stack, tuple[int, ...]]


def call(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """Returns the results of a function that reads nothing from around it."""
    return Scope().call(function, arguments)


class Scope:
    """Maps each value so far to the array, or the row of a stack, that holds it."""

    def __init__(
        self,
        arrays: Mapping[Value, Any] | None = None,
        rows: Mapping[Value, tuple[_Stack, int]] | None = None,
    ) -> None:
        """Copies the bindings of an enclosing scope, if they are given."""
        self._arrays, self._rows = dict(arrays or {}), dict(rows or {})

    def bind(self, group: Sequence[Value], array: Any) -> None:
        """Binds one value to an array, or several values to the rows of a stack."""
        if len(group) == 1:
            self._arrays[group[0]] = array
        else:
            self._bind_rows(group, array)

    def read(self, group: Sequence[Value]) -> Any:
        """Returns the array of one value, or the stack of several."""
        return self._array(group[0]) if len(group) == 1 else self._stacked(group)

    def run(self, function: Function) -> None:
        """Computes the values of a function whose arguments are bound."""
        for node in function.nodes:
            if isinstance(node, While):
                self._while(node)
            elif isinstance(node, Repeat) and node.is_scan:
                self._scan(node, function.updates)
            elif isinstance(node, Repeat):
                self._call_in_turn(node)
            else:
                arrays = primitives.apply(node.call, *map(self._array, node.inputs))
                self._arrays.update(zip(node.outputs, arrays, strict=True))

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        """Runs a function in a scope of its own, within this one."""
        inner = Scope(self._arrays, self._rows)
        for argument, array in zip(function.arguments, arguments, strict=True):
            inner.bind([argument], array)
        inner.run(function)
        return [inner.read([result]) for result in function.results]

    def _array(self, value: Value) -> Any:
        if value.constant is not None:
            return value.constant
        if value in self._arrays:
            return self._arrays[value]
        stack, index = self._rows[value]
        return lax.index_in_dim(stack.array, index, keepdims=False)

    def _bind_rows(self, values: Sequence[Value], array: Any) -> None:
        stack = _Stack(array, values)
        self._rows.update({value: (stack, index) for index, value in enumerate(values)})

    def _rows_of(self, values: Iterable[Value | None]) -> _Rows | None:
        """Returns the stack and the rows of some values, if one stack has them all."""
        places = [self._rows.get(value) if value else None for value in values]
        stacks, indices = zip(*(place or (None, 0) for place in places), strict=True)
        return (stacks[0], indices) if stacks[0] and len(set(stacks)) == 1 else None

    def _stacked(self, values: Sequence[Value]) -> Any:
        if len(set(values)) == 1:
            return lax.broadcast(self._array(values[0]), [len(values)])
        if all(value.constant is not None for value in values):
            return np.stack([*map(self._array, values)])
        homes = [
            stack if stack and index == place and len(stack.members) == len(values) else None
            for place, (stack, index) in enumerate(self._rows.get(v, (None, -1)) for v in values)
        ]
        if not any(homes):
            return jnp.stack([*map(self._array, values)])
        ((stack, _),) = collections.Counter(filter(None, homes)).most_common(1)
        array = stack.array
        for place, (value, home) in enumerate(zip(values, homes, strict=True)):
            if home is not stack:
                array = JaxArrays.with_row(array, place, self._array(value))
        return array

    def _while(self, loop: While) -> None:
        body = loop.body
        place_of = {argument: place for place, argument in enumerate(body.arguments)}
        sums = [argument for argument in body.arguments if argument.is_state]
        groups = [[place_of[value]] for value in body.arguments if not value.is_state]
        groups += [[*map(place_of.__getitem__, group)] for group in stacks_for(body, sums)]

        def packed(scope: Scope, values: Sequence[Value]) -> list[Any]:
            return [scope.read([values[place] for place in group]) for group in groups]

        def unpack(scope: Scope, values: Sequence[Value], state: Sequence[Any]) -> None:
            for group, array in zip(groups, state, strict=True):
                scope.bind([values[place] for place in group], array)

        def after(function: Function, state: Sequence[Any]) -> Scope:
            scope = Scope(self._arrays, self._rows)
            unpack(scope, function.arguments, state)
            scope.run(function)
            return scope

        final = lax.while_loop(
            lambda state: after(loop.condition, state).read(loop.condition.results),
            lambda state: packed(after(body, state), body.results),
            packed(self, loop.first),
        )
        unpack(self, loop.outputs, final)

    def _call_in_turn(self, repeat: Repeat) -> None:
        body, fixed = repeat.body, repeat.body.free_values()
        closed = Function([*fixed, *body.arguments], body.nodes, body.results)

        @jax.jit
        def block(*arguments: Any) -> list[Any]:
            return call(closed, arguments)

        for turn in range(repeat.count):
            inputs = [*fixed, *(column[turn] for column in repeat.carried + repeat.read)]
            outputs = [*(c[turn + 1] for c in repeat.carried), *(c[turn] for c in repeat.made)]
            self._arrays.update(zip(outputs, block(*map(self._array, inputs)), strict=True))

    def _scan(self, repeat: Repeat, updates: Mapping[Value, Value]) -> None:
        """Runs a `Repeat` as a `lax.scan`, which writes each variable's update into its own row."""
        in_order = tuple(range(repeat.count))
        reads = [self._rows_of(c) or (_Stack(self._stacked(c), c), in_order) for c in repeat.read]
        writes = [self._rows_of(map(updates.get, column)) for column in repeat.made]
        written = [*dict.fromkeys(rows[0] for rows in writes if rows)]
        tables = [*dict.fromkeys(rows[1] for rows in [*reads, *writes] if rows)]
        wanted = set(repeat.outputs)
        # The carry of every turn is stored if later nodes read it, as the backward pass does.
        recorded = [n for n, c in enumerate(repeat.carried) if not wanted.isdisjoint(c[1:-1])]

        def turn(state: tuple[list[Any], list[Any]], indices: list[Any]) -> tuple[Any, Any]:
            carried, stacks = state[0], dict(zip(written, state[1], strict=True))
            index = dict(zip(tables, indices, strict=True))
            arguments = [
                JaxArrays.row(
                    stacks[stack] if (stack, rows) in writes else stack.array, index[rows]
                )
                for stack, rows in reads
            ]
            results = self.call(repeat.body, [*carried, *arguments])
            kept = [carried[n] for n in recorded]
            for result, rows in zip(results[len(carried) :], writes, strict=True):
                if rows:
                    stacks[rows[0]] = JaxArrays.with_row(stacks[rows[0]], index[rows[1]], result)
                else:
                    kept.append(result)
            return (results[: len(carried)], [*stacks.values()]), kept

        first = ([self._array(c[0]) for c in repeat.carried], [stack.array for stack in written])
        with jax.named_scope(f"{SCAN_SCOPE}{repeat.count}"):
            rows = [np.array(table, np.int32) for table in tables]
            (last, changed), kept = lax.scan(turn, first, rows, repeat.count)

        self._arrays.update(zip((column[-1] for column in repeat.carried), last, strict=True))
        columns = [repeat.carried[n][:-1] for n in recorded]
        columns += [column for column, rows in zip(repeat.made, writes, strict=True) if not rows]
        for column, array in zip(columns, kept, strict=True):
            self._bind_rows(column, array)
        new_values = {
            updates[value]: value
            for column, rows in zip(repeat.made, writes, strict=True)
            for value in (column if rows else ())
        }
        for stack, array in zip(written, changed, strict=True):
            # Rows that were not written move too, so that nothing keeps the old stack alive.
            self._bind_rows([new_values.get(old, old) for old in stack.members], array)

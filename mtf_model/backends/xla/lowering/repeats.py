"""Finds runs of equal blocks among a function's nodes, so that each block is traced only once.

Nothing is assumed about the model. Two blocks are equal if they have the same calls, wired in the
same way. A block that differs at all stays outside the run. A turn is one iteration of a run.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Sequence

import numpy as np

from mtf_model.backends.xla.lowering.nodes import Call, Function, Node, Value, While

# The corresponding value of each block in a run.
Column = tuple[Value, ...]

_SHORTEST_BLOCK = 20
_PERIODS_TRIED = 12


class Repeat(Node):
    """Runs `body` `count` times. Its arguments are the `carried` values, and then the `read` ones.

    Attributes:
        carried: What each turn hands to the next: its first value, and its value after each turn.
        read: What each turn reads from before the run, such as its weights.
        made: What each turn leaves for later nodes. `body` returns these after the carried values.
        is_scan: Whether it is a loop. Otherwise each turn is a call of one function.
    """

    __slots__ = ("body", "carried", "count", "is_scan", "made", "read")

    def __init__(
        self,
        body: Function,
        count: int,
        columns: tuple[list[Column], list[Column], list[Column]],
        outputs: Sequence[Value],
        is_scan: bool,
    ) -> None:
        self.body, self.count, self.is_scan = body, count, is_scan
        self.carried, self.read, self.made = columns
        firsts = [column[0] for column in self.carried]
        inputs = [*firsts, *itertools.chain(*self.read), *body.free_values()]
        super().__init__(Call(Repeat, (), (), ()), inputs, outputs=outputs)


def with_repeats(function: Function, shortest_scan: int | None) -> Function:
    """Replaces each run of blocks by a `Repeat`, which is a scan if it has that many turns."""
    rewrite = functools.partial(with_repeats, shortest_scan=shortest_scan)
    nodes = [n.rewritten(rewrite) if isinstance(n, While) else n for n in function.nodes]
    finder = _Finder(nodes, function.results, shortest_scan)
    return dataclasses.replace(function, nodes=finder.between(0, len(nodes)))


def stacks_for(function: Function, candidates: Sequence[Value]) -> list[list[Value]]:
    """Groups the candidates so that the values which a scan reads in turn can be stacked."""
    group_of = {value: {value} for value in candidates}
    for column in _scanned_columns(function):
        if all(value in group_of and value.type == column[0].type for value in column):
            joined = set().union(*{id(group_of[v]): group_of[v] for v in column}.values())
            group_of.update(dict.fromkeys(joined, joined))
    groups = collections.defaultdict(list)
    for value in candidates:
        groups[id(group_of[value])].append(value)
    return list(groups.values())


def _scanned_columns(function: Function) -> Iterator[Column]:
    for node in function.nodes:
        if isinstance(node, While):
            yield from _scanned_columns(node.body)
        elif isinstance(node, Repeat) and node.is_scan:
            yield from node.read


class _Finder:
    """Searches a list of nodes for periodic runs."""

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Value], shortest_scan: int | None
    ) -> None:
        self._nodes, self._shortest_scan = nodes, shortest_scan
        numbers: dict[Call, int] = {}
        self._calls = np.array([numbers.setdefault(n.call, len(numbers)) for n in nodes], np.uint64)
        self._last_use = {v: place for place, node in enumerate(nodes) for v in node.inputs}
        self._last_use.update(dict.fromkeys(results, len(nodes)))

    def between(self, low: int, high: int) -> list[Node]:
        """Returns the nodes in a range, with the run that saves the most replaced first."""
        for begin, end, period in sorted(self._runs(low, high), key=_saved, reverse=True):
            count, slack = divmod(end - begin, period)
            begin += self._narrowest_cut(begin, period, slack)
            # The first block or the last may have the same calls as the rest, and other wiring.
            for skipped, dropped in ((0, 0), (1, 0), (0, 1), (1, 1)):
                start, turns = begin + skipped * period, count - skipped - dropped
                if turns > 1 and (repeat := self._repeat(start, period, turns)):
                    after = self.between(start + turns * period, high)
                    return [*self.between(low, start), repeat, *after]
        return list(self._nodes[low:high])

    def _runs(self, low: int, high: int) -> Iterator[tuple[int, int, int]]:
        """Yields the begin, end and period of ranges in which the calls repeat."""
        calls = self._calls[low:high]
        if len(calls) < 2 * _SHORTEST_BLOCK:
            return
        # The likely periods are the distances at which a short stretch of calls comes again.
        factors = np.random.default_rng(0).integers(2**63, size=_SHORTEST_BLOCK, dtype=np.uint64)
        hashes = np.lib.stride_tricks.sliding_window_view(calls, _SHORTEST_BLOCK) @ factors
        places = np.argsort(hashes, kind="stable")
        distances = np.diff(places)[np.diff(hashes[places]) == 0]
        periods = collections.Counter(distances[distances >= _SHORTEST_BLOCK].tolist())
        for period, _ in periods.most_common(_PERIODS_TRIED):
            is_same = np.pad(calls[period:] == calls[:-period], 1)
            for begin, end in np.flatnonzero(np.diff(is_same)).reshape(-1, 2).tolist():
                if end - begin >= period:
                    yield low + begin, low + end + period, period

    def _narrowest_cut(self, begin: int, period: int, slack: int) -> int:
        """Returns the shift of a run, up to `slack`, at which its turns pass on the least data."""
        nodes = self._nodes[begin : begin + 2 * period + slack]
        last_use = {value: place for place, node in enumerate(nodes) for value in node.inputs}
        crossing = np.zeros(len(nodes) + 1)
        for place, node in enumerate(nodes):
            for value in node.outputs:
                crossing[place + 1 : last_use.get(value, place) + 1] += value.type.size
        return int(np.argmin(crossing[period : period + slack + 1]))

    def _repeat(self, start: int, period: int, count: int) -> Repeat | None:
        """Returns a run as one node, or None if its blocks are not all wired alike."""
        end = start + period * count
        twins = [self._nodes[place:end:period] for place in range(start, start + period)]
        columns = [c for same in twins for c in zip(*(n.outputs for n in same), strict=True)]
        made = {column[0]: column for column in columns}
        inside = {value for column in columns for value in column}
        carried: dict[Column, Value] = {}
        read: dict[Column, Value] = {}
        wiring = []
        for same in twins:
            inputs = []
            for column in zip(*(node.inputs for node in same), strict=True):
                first = column[0]
                if made.get(first) == column or _is_fixed(column, inside):
                    inputs.append(first)
                elif inside.isdisjoint(column):
                    inputs.append(read.setdefault(column, Value(first.type)))
                elif first not in inside and made.get(column[1], ())[:-1] == column[1:]:
                    handed = (first, *made[column[1]])
                    inputs.append(carried.setdefault(handed, Value(first.type)))
                else:
                    return None
            wiring.append(inputs)

        outputs = [v for column in columns for v in column if self._last_use.get(v, 0) >= end]
        is_output, handed_on = set(outputs), [column[1] for column in carried]
        left = [c for c in columns if c[0] not in handed_on and not is_output.isdisjoint(c)]
        nodes = [
            Node(first.call, inputs, outputs=first.outputs)
            for (first, *_), inputs in zip(twins, wiring, strict=True)
        ]
        results = [*handed_on, *(column[0] for column in left)]
        body = Function([*carried.values(), *read.values()], nodes, results)
        is_scan = self._shortest_scan is not None and count >= self._shortest_scan
        return Repeat(body, count, ([*carried], [*read], left), outputs, is_scan)


def _is_fixed(column: Column, inside: Container[Value]) -> bool:
    return column[0] not in inside and column.count(column[0]) == len(column)


def _saved(run: tuple[int, int, int]) -> int:
    """Returns the number of nodes that need not be traced if a run is shared."""
    begin, end, period = run
    return ((end - begin) // period - 1) * period

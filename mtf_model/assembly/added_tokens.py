"""Gives a pretrained model the tokens of `add_tokens`, and a row for each in its tables."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from mtf_model.assembly.spec import ModelSpec
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.graph.parts import Part
from mtf_model.graph.score import outline_of_weights
from mtf_model.graph.weights import Values, Weights, is_optimizer_state
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.added_tokens import former_ids, with_tokens
from mtf_model.vocabulary.vocabularies import Vocabularies


def with_added_tokens(
    model: TrainedModel, tokens: Sequence[str] | None, build: Callable[..., ModelSpec]
) -> TrainedModel:
    """Returns the model with those of the tokens that it lacks.

    A new row is the mean of the old tokens' rows. Its logit is then the mean of theirs, so it takes
    little probability from what the model knew.

    Args:
        model: The pretrained model.
        tokens: The setting's value.
        build: Takes a model and changes to the settings, and returns its spec.
    """
    if not tokens:
        return model
    before = build(model, add_tokens=())
    old = before.vocabularies
    if (new := with_tokens(old, tokens)) is old:
        return model
    model = dataclasses.replace(model, vocabularies=new, base=None)  # It is its base no longer.
    was, now = (outline_of_weights(spec.network).variables for spec in (before, build(model)))
    tables = {}
    for name, shape in model.weights.shapes.items():
        # One that does not fit the old vocabulary is left as it is, to be refused with the reason.
        if name in was and was[name].accepts(shape) and "vocab" in dict(was[name].dimensions):
            axis = list(dict(was[name].dimensions)).index("vocab")
            is_aligned = before.network.model_type == "aligned" and name.endswith("/embedding")
            side = "inputs" if is_aligned or name.startswith("encoder/") else "targets"
            tables[name] = _Table.of(old, new, side, axis, now[name].shape[axis])
    added = int((former_ids(old.targets, new.targets) < 0).sum())
    log.info(f"The vocabulary gains {counted(added, 'token')}.")
    weights, unmerged = (
        _grown(model.weights, tables),
        model.unmerged and _grown(model.unmerged, tables),
    )
    history = dataclasses.replace(model.history, has_untrained_tokens=True)
    model = dataclasses.replace(model, weights=weights, unmerged=unmerged, history=history)
    return model.with_untrained_tokens()


@dataclasses.dataclass(frozen=True)
class _Table:
    """A variable with a row for each token. `former` has each row's old place, or -1 for none."""

    axis: int
    former: np.ndarray

    @classmethod
    def of(cls, old: Vocabularies, new: Vocabularies, side: str, axis: int, rows: int) -> "_Table":
        former = former_ids(getattr(old, side), getattr(new, side))
        return cls(axis, np.pad(former, (0, rows - len(former)), constant_values=-1))

    def shape(self, old: tuple[int, ...]) -> tuple[int, ...]:
        return (*old[: self.axis], len(self.former), *old[self.axis + 1 :])

    def grown(self, value: np.ndarray) -> np.ndarray:
        rows, is_new = np.moveaxis(value, self.axis, 0)[self.former], self.former < 0
        # Id 0 is padding, and no token.
        rows[is_new] = rows[self.former > 0].mean(0, np.float64)
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.axis))


def _grown(weights: Weights, tables: dict[str, _Table]) -> Weights:
    """Returns the weights with those tables grown, and without the optimizer's state for them."""
    shapes = {
        name: tables[name].shape(shape) if name in tables else shape
        for name, shape in weights.shapes.items()
        if not (is_optimizer_state(name) and name.startswith(tuple(tables)))
    }

    def read(name: str) -> np.ndarray:
        value = weights.read(name)
        return tables[name].grown(value) if name in tables else value

    whole = Weights(weights.origin, shapes, read)

    def read_parts(wanted: Collection[Part]) -> Values:
        yield from whole.parts([part for part in wanted if part.name in tables])
        yield from weights.parts([part for part in wanted if part.name not in tables])

    return dataclasses.replace(whole, read_parts=read_parts)

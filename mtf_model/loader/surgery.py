"""Changes a pretrained model before a run: changes its tokens, or keeps only some blocks."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, log
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.score import trace_weights
from mtf_model.models.weights import Part, Values, Weights, is_optimizer_state, renamed
from mtf_model.tokenizers.added_tokens import former_ids, with_tokens
from mtf_model.tokenizers.vocabularies import Vocabularies

_IN_A_BLOCK = re.compile(r"(\w+)/block_(\d+)/(.+)")


def with_added_tokens(
    model: TrainedModel, tokens: Sequence[str] | None, build: Callable[..., ModelSpec]
) -> TrainedModel:
    """Returns the model with any of the tokens that it lacks added to its vocabulary.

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
    added = int((former_ids(old.targets, new.targets) < 0).sum())
    log.info(f"The vocabulary gains {counted(added, 'token')}.")
    model = with_vocabularies(
        model, before, new, lambda side: former_ids(getattr(old, side), getattr(new, side)), build
    )
    history = dataclasses.replace(model.history, has_untrained_tokens=True)
    return dataclasses.replace(model, history=history).with_untrained_tokens()


def with_vocabularies(
    model: TrainedModel,
    before: ModelSpec,
    new: Vocabularies,
    former_ids_of: Callable[[str], np.ndarray],
    build: Callable[..., ModelSpec],
) -> TrainedModel:
    """Returns the model with other vocabularies, and every tensor's `vocab` dimension to match.

    Args:
        model: The pretrained model.
        before: Its spec.
        new: The other vocabularies.
        former_ids_of: Gives the old id, or -1, of each new id of "inputs" or of "targets".
        build: Takes a model, and returns its spec.
    """
    model = dataclasses.replace(model, vocabularies=new, base=None)  # It now differs from its base.
    was, now = (trace_weights(spec.network).variables for spec in (before, build(model)))
    tables = {}
    for name, shape in model.weights.shapes.items():
        # One that does not fit the old vocabulary is left as it is, to be refused with the reason.
        if name in was and was[name].accepts(shape) and "vocab" in dict(was[name].dimensions):
            axis = list(dict(was[name].dimensions)).index("vocab")
            is_aligned = before.network.model_type == "aligned" and name.endswith("/embedding")
            side = "inputs" if is_aligned or name.startswith("encoder/") else "targets"
            tables[name] = _Table.of(former_ids_of(side), axis, now[name].shape[axis])
    unmerged = model.unmerged and _with_tables(model.unmerged, tables)
    return dataclasses.replace(
        model, weights=_with_tables(model.weights, tables), unmerged=unmerged
    )


@dataclasses.dataclass(frozen=True)
class _Table:
    """A variable with a row for each token. `former` has each row's old index, or -1 for none."""

    axis: int
    former: np.ndarray

    @classmethod
    def of(cls, former: np.ndarray, axis: int, rows: int) -> "_Table":
        return cls(axis, np.pad(former, (0, rows - len(former)), constant_values=-1))

    def shape(self, old: tuple[int, ...]) -> tuple[int, ...]:
        return (*old[: self.axis], len(self.former), *old[self.axis + 1 :])

    def renumbered(self, value: np.ndarray) -> np.ndarray:
        rows, is_new = np.moveaxis(value, self.axis, 0)[self.former], self.former < 0
        # Id 0 is padding, and no token.
        rows[is_new] = rows[self.former > 0].mean(0, np.float64)
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.axis))


def _with_tables(weights: Weights, tables: dict[str, _Table]) -> Weights:
    """Returns the weights with those tables renumbered, and without their optimizer's state."""
    shapes = {
        name: tables[name].shape(shape) if name in tables else shape
        for name, shape in weights.shapes.items()
        if not (is_optimizer_state(name) and name.startswith(tuple(tables)))
    }

    def read(name: str) -> np.ndarray:
        value = weights.read(name)
        return tables[name].renumbered(value) if name in tables else value

    whole = Weights(weights.origin, shapes, read)

    def read_parts(wanted: Collection[Part]) -> Values:
        yield from whole.parts([part for part in wanted if part.name in tables])
        yield from weights.parts([part for part in wanted if part.name not in tables])

    return dataclasses.replace(whole, read_parts=read_parts)


def with_chosen_layers(model: TrainedModel | None, chosen: Sequence[int]) -> TrainedModel:
    """Applies `keep_layers` to a pretrained model."""
    if model is None or model.config is None:
        raise UsageError(
            f"keep_layers={list(chosen)} chooses among a pretrained model's blocks when a run "
            "begins. Give --pretrained and a new model_dir, or leave it out."
        )
    if model.unmerged:
        raise UsageError(
            f"keep_layers={list(chosen)} cannot apply to a model with adapters. Merge them first, "
            "with `mtf-model import --lora_rank 0`."
        )
    sources, blocks_with = {}, collections.defaultdict(set)
    for name in model.weights.shapes:
        if match := _IN_A_BLOCK.fullmatch(name):
            blocks_with[match[1], match[3]].add(int(match[2]))
        elif not is_optimizer_state(name):
            sources[name] = name
    stacks = {stack for stack, _ in blocks_with}
    depth = min(
        (1 + max(max(b) for (s, _), b in blocks_with.items() if s == stack) for stack in stacks),
        default=0,
    )
    if max(chosen) >= depth:
        raise UsageError(
            f"keep_layers={list(chosen)} counts blocks from 0, and {model.weights.origin} has "
            f"{depth} in a stack. Choose numbers below that."
        )
    for (stack, leaf), blocks in blocks_with.items():
        # What only the first block has, such as T5's relative position bias, serves them all.
        is_shared = blocks == {0} and depth > 1
        for new, old in enumerate([0] if is_shared else chosen):
            if old in blocks and not is_optimizer_state(leaf):
                sources[f"{stack}/block_{new:03}/{leaf}"] = f"{stack}/block_{old:03}/{leaf}"
    scopes = ["encoder/", "decoder/"] if "encoder" in stacks else [""]
    lines = [f"num_layers = {len(chosen)}"]
    lines += [f"{scope}make_layer_stack.num_layers = {len(chosen)}" for scope in scopes]
    config = dataclasses.replace(model.config, text="\n".join([model.config.text, *lines, ""]))
    weights = renamed(model.weights, sources)
    return dataclasses.replace(model, weights=weights, config=config, base=None)

"""Scores examples that share prompts, as the choices of a multiple-choice question do."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.models.network import DECODER_INPUTS, Network
from mtf_model.models.shared_prompts import (
    BRANCHES,
    PICKS,
    POSITIONS,
    SEGMENTS,
    SharedPromptScore,
)
from mtf_model.score.packing import PackedGroup, packed_groups
from mtf_model.tokenizers.tokenizing import Tokens

_FED = (
    *("inputs", "inputs_segmentation", "inputs_position", "targets"),
    *(DECODER_INPUTS, SEGMENTS, POSITIONS, BRANCHES, PICKS),
)


class Likelihood(NamedTuple):
    """A target's log-likelihood in nats, its tokens, and whether greedy decoding would write it."""

    score: float
    tokens: int
    is_greedy: bool


class _Branch(NamedTuple):
    """An example from its first scored token on. `targets` are positive where they are scored."""

    place: int
    targets: np.ndarray


@dataclasses.dataclass
class _Tree:
    """A prompt and its continuations. An encoder-decoder's prompt is its `inputs` and id 0."""

    inputs: np.ndarray | None
    prompt: np.ndarray
    branches: list[_Branch] = dataclasses.field(default_factory=list)
    size: int = 0

    def features(self, first_position: int) -> Tokens:
        """A continuation's last token is only predicted, and its first from the prompt's last."""
        end = len(self.prompt)
        ids, positions, branches = [self.prompt], [np.arange(end)], [np.zeros(end, np.int32)]
        targets, picks, used = [], [], end
        for number, (_, wanted) in enumerate(self.branches, 1):
            steps = np.arange(len(wanted) - 1)
            ids.append(np.abs(wanted[:-1]))
            positions.append(end + steps)
            branches.append(np.full(len(steps), number))
            targets.append(wanted[wanted > 0])
            picks.append(np.append(end - 1, used + steps)[wanted > 0])
            used += len(steps)
        parts = {DECODER_INPUTS: ids, POSITIONS: positions, BRANCHES: branches, PICKS: picks}
        features = {name: np.concatenate(each) for name, each in parts.items()}
        features[POSITIONS] += first_position
        inputs = {} if self.inputs is None else {"inputs": self.inputs}
        return {**inputs, **features, "targets": np.concatenate(targets)}


def likelihoods(
    model: LoadedModel, examples: Mapping[int, Tokens], longest_row: int
) -> Iterator[tuple[int, Likelihood]]:
    """Yields each example's place and likelihood, in any order. Each must fit in a row."""
    spec, network = model.spec, model.spec.network
    trees = _trees(network, examples, longest_row)
    if not trees:
        return
    # A hidden start token is left out here, and the others keep their positions.
    joined = [tree.features(int(not network.scores_first_tokens)) for tree in trees]
    sides = [side for side in ("inputs", DECODER_INPUTS, "targets") if side in joined[0]]
    groups = packed_groups(spec, joined, dict.fromkeys(sides, longest_row), range(len(joined)))
    jobs = (Job(SharedPromptScore(network), _batch(group)) for group in groups)
    for group, outputs in zip(groups, model.run_all(jobs), strict=True):
        rows = zip(group.places, outputs["nats"], outputs["is_likeliest"], strict=False)
        for row, nats, is_likeliest in rows:
            end = 0
            for place, targets in (branch for n in row for branch in trees[n].branches):
                start, end = end, end + int((targets > 0).sum())
                score = -float(nats[start:end].sum(dtype=np.float64))
                yield place, Likelihood(score, end - start, bool(is_likeliest[start:end].all()))


def _trees(network: Network, examples: Mapping[int, Tokens], longest_row: int) -> list[_Tree]:
    """Gathers the examples by prompt. A prompt is repeated where its continuations fill a row."""
    trees: list[_Tree] = []
    open_trees: dict[tuple[bytes, bytes], _Tree] = {}
    for place, example in examples.items():
        inputs, targets = example.get("inputs"), example["targets"]
        if DECODER_INPUTS in example:
            read = example[DECODER_INPUTS]
        elif network.scores_first_tokens:
            read = np.append(np.int32(0), np.abs(targets[:-1]))
        else:
            read, targets = np.abs(targets[:-1]), targets[1:]
        if not (targets > 0).any():
            continue
        first = int(np.argmax(targets > 0))
        prompt, targets = read[: first + 1], targets[first:]
        key = (b"" if inputs is None else inputs.tobytes(), prompt.tobytes())
        tree = open_trees.get(key)
        if tree is None or tree.size + len(targets) > longest_row:
            tree = open_trees[key] = _Tree(inputs, prompt, size=len(prompt))
            trees.append(tree)
        tree.branches.append(_Branch(place, targets))
        tree.size += len(targets)
    return trees


def _batch(group: PackedGroup) -> dict[str, np.ndarray]:
    read, scored = group.lengths[DECODER_INPUTS], group.lengths["targets"]
    lengths = {**group.lengths, POSITIONS: read, BRANCHES: read, PICKS: scored}
    batch = dataclasses.replace(group, lengths=lengths).features()
    for picks, owners, segments in zip(
        batch[PICKS], batch["targets_segmentation"], batch[SEGMENTS], strict=True
    ):
        picks += _starts(segments)[owners]
    return {name: values for name, values in batch.items() if name in _FED}


def _starts(segments: Sequence[int]) -> np.ndarray:
    """Returns the place in a row at which each segment starts, with 0 for padding."""
    return np.append(0, np.cumsum([0, *np.bincount(segments)[1:]])).astype(np.int32)

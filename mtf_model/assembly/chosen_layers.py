"""Makes a shallower model of some of a pretrained model's blocks, as a student for it."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.errors import UsageError
from mtf_model.graph.weights import is_optimizer_state, renamed

_IN_A_BLOCK = re.compile(r"(\w+)/block_(\d+)/(.+)")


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

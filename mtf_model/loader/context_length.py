"""Decides how many tokens a model reads and writes in inference.

Lengths that a user gave are kept, whether for this call or for the run that saved the checkpoint.
Any other lengths in a directory's config were chosen for training, and bind only training.
Inference then has the model's whole context.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.errors import UsageError
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.score import learned_positions
from mtf_model.parallel.batch import DEFAULT_LENGTH, Lengths

# In a checkpoint's record: whether the user gave the `sequence_length` of the directory's config.
LENGTHS_GIVEN = "lengths_given"


def for_inference(spec: ModelSpec, directory: ModelDirectory, step: int) -> ModelSpec:
    """Returns the spec with the lengths that generating, scoring and exporting a step have."""
    record: Mapping[str, Any] = {}
    with contextlib.suppress(UsageError):  # Inference can do without a damaged record.
        record = directory.record(step)
    # A user's `predict_fn` gets batches of exactly the configured lengths.
    if lengths_were_given(spec, record) or spec.settings.predict_fn:
        return spec
    return _with_whole_context(spec)


def _with_whole_context(spec: ModelSpec) -> ModelSpec:
    """Returns the spec with lengths that cut nothing which the model can read."""
    context = spec.context_length
    lengths = Lengths(context, min(DEFAULT_LENGTH, context), max_targets=context)
    if spec.network.continues_prompts:  # A prompt leaves a position for at least one new token.
        lengths = dataclasses.replace(lengths, inputs=max(1, context - 1), context=context)
    return spec.with_lengths(lengths)


def for_evaluation(spec: ModelSpec, longest: Lengths) -> ModelSpec:
    """Returns the spec with the whole context, and with outputs as long as the longest target."""
    own, context = spec.plan.lengths, spec.context_length
    targets = max(own.targets, min(longest.targets, context))
    if spec.settings.predict_fn:  # Its batches are padded in full, so they get only what they need.
        return spec.with_lengths(Lengths(max(own.inputs, min(longest.inputs, context)), targets))
    whole = _with_whole_context(spec).plan.lengths
    return spec.with_lengths(dataclasses.replace(whole, targets=targets))


def lengths_were_given(spec: ModelSpec, record: Mapping[str, Any]) -> bool:
    """Returns whether the spec's lengths are a user's, given the record of its checkpoint."""
    configuration = spec.configuration
    if "sequence_length" not in configuration.remembered:
        return "sequence_length" in configuration.given
    if LENGTHS_GIVEN in record:
        return bool(record[LENGTHS_GIVEN])
    if not record:  # The original t5 wrote the directory, and it has no defaults from the data.
        return True
    # Formats 1 and 2 mark lengths that were chosen from the data, but not a constant default.
    if "inference_lengths" in record:
        return False
    defaults = {DEFAULT_LENGTH}
    if record.get("origin") and (positions := spec.max_positions):
        # An import took less from a model with few positions, and GPT-2 always took half of its.
        share = positions // 2 if spec.network.continues_prompts else positions
        is_gpt2 = spec.network.continues_prompts and learned_positions(spec.network)
        defaults.add(share if is_gpt2 else min(share, DEFAULT_LENGTH))
    lengths = spec.plan.lengths
    return lengths.inputs != lengths.targets or lengths.inputs not in defaults

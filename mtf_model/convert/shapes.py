"""The shapes in which an exported program is built, so that it takes all that `predict` takes.

A program has fixed shapes, and one as long as a model's whole context would make every call slow.
So an export holds a program for whole batches at the lengths of training, and a few programs for
longer inputs, which take one row at a time.
"""

import dataclasses

from mtf_model.assembly.spec import ModelSpec
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.plan.batch import Lengths

_SHORTEST_OF_THE_LONGER = 512
_GROWTH = 4


def specs_by_length(as_trained: ModelSpec, whole: ModelSpec, scores: bool) -> list[ModelSpec]:
    """Returns a spec for each program of an export, shortest first.

    Args:
        as_trained: The model with the lengths of its config.
        whole: The model with the lengths that inference has. They are the same if a user gave them.
        scores: Whether the programs score targets. Otherwise `targets` is the limit of an output.
    """
    first, most = as_trained.plan.lengths, whole.plan.lengths
    if first == most:
        return [whole]
    if scores:
        most = Lengths(most.inputs, most.max_targets or most.targets)
        if whole.network.model_type == "delimited_lm":  # The two sides share one context.
            most = Lengths(most.targets // 2, most.targets // 2)

    def within(inputs: int, targets: int) -> Lengths:
        targets = min(targets, most.targets) if scores else most.targets
        return dataclasses.replace(most, inputs=min(inputs, most.inputs), targets=targets)

    specs = [whole.with_lengths(within(first.inputs, first.targets))]
    length, longest = (first.longest, most.longest) if scores else (first.inputs, most.inputs)
    while specs[-1].plan.lengths != most:
        length = max(_SHORTEST_OF_THE_LONGER, length * _GROWTH)
        length = longest if 2 * length >= longest else length
        rows, lengths = whole.plan.mesh.replicas, within(length, length)
        plan = dataclasses.replace(whole.plan, batch_size=rows, lengths=lengths)
        specs.append(dataclasses.replace(whole, plan=plan))
        if length > LONGEST_DENSE_ROW:
            specs[-1] = specs[-1].with_hardware(long_rows=True)
    return specs

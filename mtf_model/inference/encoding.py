"""From inputs to the encoder's hidden states."""

from collections.abc import Sequence

import numpy as np

from mtf_model.assembly.loaded_model import Job, LoadedModel
from mtf_model.errors import UsageError
from mtf_model.graph.encode import Encode
from mtf_model.inference import batching
from mtf_model.inference.failures import explaining_memory
from mtf_model.vocabulary.tokenizing import Tokens


def hidden_states(model: LoadedModel, examples: Sequence[Tokens]) -> list[np.ndarray]:
    """Returns [tokens, d_model] for each shaped example."""
    network = model.spec.network
    if network.continues_prompts:
        raise UsageError(
            f"encode needs an encoder, and model_type={network.model_type!r} has only a decoder. "
            "Use a 'bitransformer' or 'aligned' model."
        )
    states = {}
    lengths = {"inputs": model.spec.plan.lengths.inputs}
    groups = batching.groups(model.spec, examples, lengths)
    jobs = (Job(Encode(network), group.features()) for group in groups)
    with explaining_memory(model.spec.plan):
        for group, outputs in zip(groups, model.run_all(jobs), strict=True):
            for place, row in zip(group.places, outputs["hidden"], strict=False):
                states[place] = row[..., : len(examples[place]["inputs"]), :].copy()
    return [states[place] for place in range(len(examples))]

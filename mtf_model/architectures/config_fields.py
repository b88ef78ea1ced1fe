"""Refuses the fields of a config.json that a family does not implement."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError

# Each changes what transformers computes for one of our families, in the model or in the masks and
# caches that all its models share. It ignores a field that it does not know, and so do we.
_MATERIAL = (
    *("auto_map", "quantization_config", "pruned_heads", "per_layer_config", "is_decoder"),
    *("add_cross_attention", "scale_attn_by_inverse_layer_idx", "partial_rotary_factor"),
    *("encoder_layerdrop", "decoder_layerdrop", "sliding_window", "layer_types"),
    *("attention_chunk_size", "kv_sharing_modes", "use_bidirectional_attention"),
    # BART's code had these when it ran mBART and Pegasus too.
    *("normalize_before", "add_final_layer_norm", "add_bias_logits"),
)


def refuse_others(
    config: Mapping[str, Any],
    known: Collection[str],
    fixed: Mapping[str, Sequence[Any]],
    source: str,
) -> None:
    """Refuses a field that would change the model's results, and that is not implemented.

    Args:
        config: The fields.
        known: Those that the family reads, or knows not to matter.
        fixed: For each field that is implemented only in part, the values that it may have.
        source: The user's name for the model.
    """
    for name, value in config.items():
        if name in fixed:
            if value not in fixed[name]:
                raise UsageError(
                    f"{source} has {name}={reprlib.repr(value)}, and only "
                    f"{' or '.join(repr(v) for v in fixed[name] if v is not None)} is implemented. "
                    "It would give other results, so choose another model."
                )
        elif value and name.rpartition(".")[2] in _MATERIAL and name not in known:
            raise UsageError(
                f"{source} has {name}={reprlib.repr(value)}, which is not implemented. It would "
                "give other results, so choose another model."
            )

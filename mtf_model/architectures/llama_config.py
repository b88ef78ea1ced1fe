"""Reads the parts of config.json that Llama and its relatives have in common."""

import reprlib
from collections.abc import Mapping
from typing import Any

from mtf_model import limits
from mtf_model.architectures.protocol import refuse_unimplemented
from mtf_model.errors import UsageError, is_number
from mtf_model.io.json_files import FRACTION, OBJECT, TRUTH, Kind, whole_number_up_to
from mtf_model.layers.positions import check_scaling

_WIDTH, _HEADS = (whole_number_up_to(each.most, 1) for each in (limits.WIDTH, limits.HEADS))
_LENGTH = whole_number_up_to(limits.LENGTH.most, 1)
FIELDS = {
    "vocab_size": whole_number_up_to(limits.VOCABULARY.most, 1),
    "hidden_size": _WIDTH,
    "intermediate_size": whole_number_up_to(limits.FEED_FORWARD.most, 1),
    "num_hidden_layers": whole_number_up_to(limits.LAYERS.most, 1),
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _HEADS.or_null(),
    "head_dim": _WIDTH.or_null(),
    "max_position_embeddings": _LENGTH,
    "sliding_window": _LENGTH.or_null(),
    "max_window_layers": whole_number_up_to(limits.LAYERS.most),
    "layer_types": Kind("a list", lambda value: isinstance(value, list)).or_null(),
    "rms_norm_eps": FRACTION,
    "attention_dropout": FRACTION.or_null(),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), OBJECT.or_null()),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), TRUTH),
    "use_sliding_window": TRUTH,
}
FULL, SLIDING = "full_attention", "sliding_attention"
FIXED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1, None), "is_causal": (True,)}


def check_heads(heads: int, key_heads: int | None, source: str) -> None:
    if not key_heads or heads % key_heads:
        raise UsageError(
            f"{source} has num_key_value_heads={key_heads}, which must divide "
            f"num_attention_heads={heads}. Fetch its config.json again."
        )


def sliding_blocks(kinds: list[Any], blocks: int, source: str) -> tuple[int, ...]:
    """Returns the blocks to which `layer_types` gives a sliding window."""
    if len(kinds) != blocks or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise UsageError(
            f"{source} has layer_types={reprlib.repr(kinds)}. Each of its {blocks} blocks must be "
            f"{FULL!r} or {SLIDING!r}, so choose another model."
        )
    return tuple(block for block, kind in enumerate(kinds) if kind == SLIDING)


def read_rope(
    config: Mapping[str, Any], positions: int, source: str
) -> tuple[float, dict[str, Any] | None]:
    """Returns the rotary base and scaling, as transformers 4 or 5 saved them."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {name: value for name, value in (config.get(field) or {}).items() if value is not None}
    base = rope.pop("rope_theta", config.get("rope_theta", 10000.0))
    if not is_number(base) or base <= 1:
        raise UsageError(f"{source} has rope_theta={base!r}. It must be a number above 1.")
    rope.setdefault("rope_type", rope.pop("type", "default"))
    for name, default in (("partial_rotary_factor", 1), ("truncate", True)):
        if rope.get(name) == default:
            del rope[name]
    if rope["rope_type"] == "default":
        refuse_unimplemented({f"{field}.{name}": value for name, value in rope.items()}, {}, source)
        return float(base), None
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", positions)
    check_scaling(f"{source}'s {field}", rope)
    return float(base), rope

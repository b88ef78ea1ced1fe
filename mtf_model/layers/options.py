"""`Layers`: the options that change a stack's layers. docs/layers.md explains each one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gin

from mtf_model import limits
from mtf_model.errors import UsageError, check_flag, is_number, one_of, positive_number
from mtf_model.layers.positions import check_scaling

RECOMPUTATIONS = ("none", "minimal", "minimal_offloaded", "minimal_flash", "full")
_SINUSOIDS = ("sinusoidal", "fairseq_sinusoidal")
_WITHOUT_A_START = ("learned", "rotary", "none")
_CHOICES = {
    "norm": ("layer", "fused_layer", "mixed_fused_layer", "rms", "scale"),
    "positions": ("learned", "none", "relative", "rotary", *_SINUSOIDS),
    "attention": ("dense", "chunked", "flash", "auto"),
    "sparse_attention": ("none", "all", "interspersed"),
    "loss": ("mesh", "masked_mean"),
    "recompute": RECOMPUTATIONS,
}
_POSITIVE = (
    *("norm_epsilon", "rotary_base", "init_stddev", "layer_scale"),
    *("attention_cap", "logits_cap", "query_divisor", "rotary_window_base"),
)
_RANGES = {
    "attention_block": (1, limits.LENGTH),
    "sparse_window": (1, limits.LENGTH),
    "sparse_first_tokens": (0, limits.LENGTH),
    "feed_forward_chunk": (1, limits.LENGTH),
    "logits_chunk": (1, limits.LENGTH),
    "token_types": (2, limits.TABLE),
    "token_type_separator": (1, limits.VOCABULARY),
    "start_token": (0, limits.VOCABULARY),
    "recompute_group": (0, limits.LAYERS),
    "sliding_window": (1, limits.LENGTH),
    "sliding_window_pattern": (2, limits.LAYERS),
    "position_offset": (0, limits.LENGTH),
    "forced_first_token": (1, limits.VOCABULARY),
}
_LISTS = {
    "end_tokens": (2, limits.VOCABULARY),
    "suppressed_tokens": (2, limits.VOCABULARY),
    "sliding_window_blocks": (0, limits.LAYERS),
}


@dataclasses.dataclass(frozen=True)
class Layers:
    """Changes to the stack that Mesh TensorFlow's bindings describe. None keeps the model's own."""

    norm: str | None = None
    norm_epsilon: float | None = None
    norm_scale: bool = True
    norm_bias: bool = True

    positions: str | None = None
    rotary_base: float = 10000.0

    token_types: int | None = None
    token_type_separator: int = 1
    start_token: int = 0
    mask_padded_vocabulary: bool = False
    scale_tied_logits: bool = True
    gather_logits: bool = False
    loss: str = "mesh"
    float32_loss: bool | None = None

    attention: str | None = None
    attention_block: int = 256
    attention_bias: bool = False
    sparse_attention: str = "none"
    sparse_window: int = 64
    sparse_first_tokens: int = 16
    chunked_feed_forward: bool = False
    feed_forward_chunk: int = 128

    init_stddev: float | None = None
    scale_output_init: bool = False
    local_bias_init: bool = False
    drop_path: float = 0.0
    layer_scale: float | None = None

    recompute: str = "none"
    recompute_group: int = 1
    split_saved_inputs: bool = False
    offload_saved_inputs: bool = False

    rotary_scaling: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    attention_bias_on_output: bool = True
    qk_norm: bool = False
    sliding_window: int | None = None
    sliding_window_blocks: tuple[int, ...] = ()
    attend_to_start: bool = True
    end_tokens: tuple[int, ...] = ()
    forced_first_token: int | None = None
    suppressed_tokens: tuple[int, ...] = ()
    train_start_token: bool = True

    norm_unit_offset: bool = False
    embedding_norm: bool = False
    branch_norm: bool = False
    shared_positions: bool = True
    position_offset: int = 0
    scale_embeddings: bool = False
    exact_gelu: bool = False
    query_divisor: float | None = None
    attention_cap: float | None = None
    logits_cap: float | None = None
    logits_bias: bool = False
    chunked_logits: bool | None = None
    logits_chunk: int = 256
    layer_drop: float = 0.0
    parallel_residual: bool = False
    rotary_fraction: float = 1.0
    rotary_window_base: float | None = None
    qk_norm_unit_offset: bool = False
    sliding_window_pattern: int | None = None

    @property
    def has_layer_norm(self) -> bool:
        return (self.norm or "").endswith("layer")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                _check(field.name, value)
        for name in _LISTS:
            object.__setattr__(self, name, tuple(getattr(self, name)))
        is_sparse = self.sparse_attention != "none"
        has_blocks = self.attention not in (None, "dense")
        for name, applies, needed in (
            ("norm_epsilon", self.norm, "a norm"),
            ("norm_scale", self.has_layer_norm, "one of the layer norms as norm"),
            ("norm_bias", self.has_layer_norm, "one of the layer norms as norm"),
            ("norm_unit_offset", self.norm == "rms", "norm='rms'"),
            ("embedding_norm", self.norm, "a norm"),
            ("branch_norm", self.norm, "a norm"),
            ("shared_positions", self.positions == "learned", "positions='learned'"),
            ("position_offset", not self.shared_positions, "shared_positions=False"),
            ("rotary_base", self.positions == "rotary", "positions='rotary'"),
            ("rotary_scaling", self.positions == "rotary", "positions='rotary'"),
            ("rotary_fraction", self.positions == "rotary", "positions='rotary'"),
            ("rotary_window_base", self.positions == "rotary", "positions='rotary'"),
            ("rotary_window_base", self.sliding_window, "sliding_window"),
            ("qk_norm_unit_offset", self.qk_norm, "qk_norm=True"),
            ("attention_bias_on_output", self.attention_bias, "attention_bias=True"),
            ("sliding_window_blocks", self.sliding_window, "sliding_window"),
            ("sliding_window_pattern", self.sliding_window, "sliding_window"),
            ("sliding_window_pattern", not self.sliding_window_blocks, "sliding_window_blocks=[]"),
            ("token_type_separator", self.token_types, "token_types"),
            ("attention_block", has_blocks, "attention='flash' or 'chunked'"),
            ("sparse_window", is_sparse, "sparse_attention"),
            ("sparse_first_tokens", is_sparse, "sparse_attention"),
            ("feed_forward_chunk", self.chunked_feed_forward, "chunked_feed_forward=True"),
            ("logits_chunk", self.chunked_logits, "chunked_logits=True"),
            ("scale_output_init", self.init_stddev, "init_stddev"),
            ("local_bias_init", self.positions in (None, "relative"), "positions='relative'"),
            ("recompute_group", self.recompute != "none" or not self.recompute_group, "recompute"),
            ("split_saved_inputs", self.recomputes, "recompute"),
            ("offload_saved_inputs", self.recomputes, "recompute"),
        ):
            if getattr(self, name) != getattr(Layers, name) and not applies:
                raise UsageError(
                    f"Layers.{name}={getattr(self, name)!r} would have no effect. Set {needed} "
                    f"too, or set it back to {getattr(Layers, name)!r}."
                )
        if self.attention_cap and is_sparse:
            raise UsageError(
                f"Layers.sparse_attention={self.sparse_attention!r} cannot apply with "
                f"attention_cap={self.attention_cap}. Leave out one or the other."
            )
        if self.chunked_logits and (self.gather_logits or self.float32_loss is False):
            other = "gather_logits=True" if self.gather_logits else "float32_loss=False"
            raise UsageError(
                f"Layers.{other} cannot apply with chunked_logits=True, which keeps no logits and "
                "works in float32. Leave out one or the other."
            )
        if not self.attend_to_start and (is_sparse or self.positions not in _WITHOUT_A_START):
            name = "sparse_attention" if is_sparse else "positions"
            raise UsageError(
                f"Layers.{name}={getattr(self, name)!r} cannot apply with attend_to_start=False, "
                "which needs learned, rotary or no positions, and no sparse attention. Change one."
            )

    def window_of(self, block: int) -> int | None:
        """Returns the sliding window of a block's self-attention, if it has one."""
        if self.sliding_window_pattern:
            return self.sliding_window if (block + 1) % self.sliding_window_pattern else None
        slides = block in self.sliding_window_blocks or not self.sliding_window_blocks
        return self.sliding_window if slides else None

    @property
    def has_own_positions(self) -> bool:
        """Whether a stack has a table of absolute positions that is not Mesh TensorFlow's."""
        return self.positions in _SINUSOIDS or not self.shared_positions

    @property
    def recomputes(self) -> bool:
        return self.recompute != "none" and self.recompute_group > 0

    @property
    def offloading(self) -> str | None:
        """The option that offloads activations to the host, as text for a message, or None."""
        if self.offload_saved_inputs:
            return "Layers.offload_saved_inputs=True"
        is_offloaded = self.recomputes and self.recompute == "minimal_offloaded"
        return "Layers.recompute='minimal_offloaded'" if is_offloaded else None


gin.register(Layers)


def bound_options() -> Layers:
    """Returns the options of the current gin scope.

    With none bound, gin is not asked, so that the operative config stays one that t5 can read.
    """
    if not gin.get_bindings(Layers, resolve_references=False):
        return Layers()
    return Layers(**dataclasses.asdict(gin.get_configurable(Layers)()))


def _check(name: str, value: Any) -> None:
    setting = f"Layers.{name}"
    if name in _CHOICES:
        one_of(setting, value, _CHOICES[name])
    elif name in _POSITIVE:
        positive_number(setting, value)
    elif name in _RANGES:
        least, limit = _RANGES[name]
        limit.whole_number(setting, value, least)
    elif name == "rotary_scaling":
        check_scaling(setting, value)
    elif name == "rotary_fraction":
        if not is_number(value) or not 0 < value <= 1:
            raise UsageError(f"{setting}={value!r} must be a number above 0, and at most 1.")
    elif name in _LISTS:
        if not isinstance(value, list | tuple):
            raise UsageError(f"{setting}={value!r} must be a list of numbers, such as [7, 9].")
        least, limit = _LISTS[name]
        for place, number in enumerate(value):
            limit.whole_number(f"{setting}[{place}]", number, least)
    elif name not in ("drop_path", "layer_drop"):
        check_flag(setting, value)
    elif not is_number(value) or not 0 <= value < 1:
        raise UsageError(f"{setting}={value!r} must be a probability, from 0 and below 1.")

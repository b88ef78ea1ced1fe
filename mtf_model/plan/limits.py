"""The largest value of each size that a user or a config can set. docs/reference.md lists them.

Each is well above real use. Beyond it, a slip or a bad file would take minutes or all the memory
before it failed.
"""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from mtf_model.errors import UsageError, whole_number


@dataclasses.dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, setting: str, value: Any) -> None:
        """Refuses a number that is above the limit."""
        if isinstance(value, numbers.Real) and not value <= self.most:
            raise self._error(f"{setting}={value!r}")

    def check_total(self, setting: str, total: int) -> None:
        """Refuses a total above the limit. `setting` is the text of what led to that total."""
        if total > self.most:
            raise self._error(f"{setting} comes to {total:,}, which")

    def whole_number(self, setting: str, value: Any, minimum: int = 1) -> int:
        """Returns `value` as an int, or refuses one that is not from `minimum` to the limit."""
        self.check(setting, value)
        return whole_number(setting, value, minimum)

    def _error(self, subject: str) -> UsageError:
        return UsageError(f"{subject} is above the limit of {self.most:,} {self.unit}. Lower it.")


DEVICES = Limit(2**16, "devices")
VIRTUAL_DEVICES = Limit(2**9, "virtual CPU devices on a host")
HOSTS = Limit(2**14, "hosts")
STAGES = Limit(2**8, "pipeline stages")
ROWS = Limit(2**20, "rows in a batch")
BATCH_TOKENS = Limit(2**28, "tokens in a batch")
MICROBATCHES = Limit(2**16, "microbatches")
LENGTH = Limit(2**20, "tokens in a sequence")
BEAMS = Limit(2**10, "beams")
SAMPLES = Limit(2**10, "outputs for an input")
STOPS = Limit(2**6, "stop texts")
BAD_WORDS = Limit(2**14, "bad words")
CHOICES = Limit(2**16, "choices")
PHRASE = Limit(2**12, "characters in a stop text, a bad word or a choice")
PATTERN = Limit(2**16, "characters in a prefix, a regular expression or a schema")
ALPHA = Limit(2**5, "for the exponent of a length penalty")
PENALTY = Limit(100, "for a repetition penalty")
STEPS = Limit(10**15, "steps")
RUN_TOKENS = Limit(10**18, "tokens in a planned run")
EPOCHS = Limit(10**5, "epochs")
EXAMPLES = Limit(2**32, "examples in a split")
SOURCES = Limit(2**9, "sources in a mixture")
LOOP_STEPS = Limit(2**20, "steps in a loop")
VOCABULARY = Limit(2**22, "tokens in a vocabulary")
ADDED_TOKENS = Limit(2**16, "added tokens")
TOKEN = Limit(2**8, "characters in a token")
LAYERS = Limit(2**11, "layers")
WIDTH = Limit(2**17, "channels")
FEED_FORWARD = Limit(2**20, "feed-forward channels")
HEADS = Limit(2**12, "heads")
MEMBERS = Limit(2**10, "ensemble members")
RANK = Limit(2**12, "for the rank of an adapter")
TABLE = Limit(2**16, "experts, position buckets or token types")
TEMPLATE = Limit(2**16, "characters in a template")
WORKBOOK = Limit(2**32, "bytes in an unpacked workbook")
OTHER = Limit(2**24, "for any other size of a model")

# By their names as gin parameters or macros, and in a Hugging Face config.
_OF_A_MODEL = {
    **dict.fromkeys(("num_layers", "num_decoder_layers", "n_layer"), LAYERS),
    **dict.fromkeys(("d_model", "n_embd", "d_kv", "key_value_size"), WIDTH),
    **dict.fromkeys(("d_ff", "hidden_size", "n_inner"), FEED_FORWARD),
    **dict.fromkeys(("num_heads", "num_memory_heads", "n_head"), HEADS),
    **dict.fromkeys(("vocab_size", "vocab_divisor"), VOCABULARY),
    **dict.fromkeys(("max_length", "n_positions", "radius"), LENGTH),
    **dict.fromkeys(("num_experts", "relative_attention_num_buckets"), TABLE),
    "ensemble": MEMBERS,
}
# These are numbers to compute with, and size nothing.
_NOT_SIZES = ("rotary_base", "loss_denominator")


def check_size_of_model(name: str, setting: str, value: Any) -> None:
    """Refuses a gin parameter or macro that would make a model too large to build."""
    if isinstance(value, list | tuple):
        for item in value:
            check_size_of_model(name, setting, item)
    elif name in _OF_A_MODEL:
        _OF_A_MODEL[name].check(setting, value)
    elif isinstance(value, int) and name not in _NOT_SIZES:
        OTHER.check(setting, value)


def check_huggingface_config(config: Mapping[str, Any], source: str) -> None:
    """Refuses a config.json with a size that is not a whole number within its limit."""
    # There, `max_length` is an option of decoding.
    for name in sorted(config.keys() & _OF_A_MODEL.keys() - {"max_length"}):
        if config[name] is not None:
            _OF_A_MODEL[name].whole_number(f"{source}'s {name}", config[name])

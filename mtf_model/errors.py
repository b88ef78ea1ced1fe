"""The errors that users are meant to read, and the pieces their messages share."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

# What transformers, TRL, PEFT and OpenAI's API call some of our settings.
_OUR_NAMES = {
    **dict.fromkeys(("lr", "rate"), "learning_rate"),
    **dict.fromkeys(("max_length", "max_tokens"), "max_new_tokens"),
    **dict.fromkeys(("max_seq_length", "max_seq_len", "max_model_len"), "sequence_length"),
    **dict.fromkeys(("r", "rank", "lora_r"), "lora_rank"),
    **dict.fromkeys(("dtype", "torch_dtype", "bf16", "fp16"), "precision"),
    **dict.fromkeys(("model", "model_name_or_path"), "pretrained"),
    "num_beams": "beam_size",
    "do_sample": "temperature",
    "min_length": "min_new_tokens",
    "stop_strings": "stop",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "output_dir": "model_dir",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "microbatches",
    "max_grad_norm": "clip_gradient_norm",
    "lr_scheduler_type": "schedule",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoint_max",
    "eval_steps": "validate_every",
    "logging_steps": "log_every",
    "metric_for_best_model": "best_metric",
    "target_modules": "lora_targets",
}


class UsageError(ValueError):
    """A setting, file or directory that cannot be used. The message says what to change."""


class KeywordError(UsageError, TypeError):
    """A keyword that a function does not take. It is a `TypeError` too, as Python's own is."""


class TrainingError(RuntimeError):
    """A run that started well and could not go on. Its saved checkpoints are intact."""


class HostLostError(TrainingError):
    """A run on several hosts that lost one. The process cannot use JAX again, and should exit."""

    def __str__(self) -> str:
        cause = (
            f" The collective failed with: {' '.join(self.args[0].split())}" if self.args else ""
        )
        return (
            "Another host of this run has stopped or cannot be reached, so this one stops too. "
            "Give every host the same command again, and the run goes on from its last "
            f"checkpoint.{cause}"
        )


def likeliest(name: str, known: Collection[str]) -> str | None:
    """Returns the known name that `name` is a slip for, or another library's word for."""
    if _OUR_NAMES.get(name) in known:
        return _OUR_NAMES[name]
    return next(iter(difflib.get_close_matches(name, known, n=1)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if `name` looks meant for a known name, else ""."""
    meant = likeliest(name, list(known))
    return f" Did you mean {meant!r}?" if meant else ""


def whole_number(setting: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises a UsageError that names the setting."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UsageError(f"{setting}={value!r} must be a whole number, {minimum} or more.")
    return int(value)


def one_of(setting: str, value: Any, known: Iterable[str]) -> str:
    """Returns `value` if it is a known choice, or raises a UsageError that lists them."""
    choices = list(known)
    if value not in choices:
        raise UsageError(
            f"{setting}={value!r} is unknown. Use one of: {', '.join(choices)}."
            + suggestion(str(value), choices)
        )
    return str(value)


def positive_number(name: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise UsageError(f"{name}={value!r} must be a number above 0.")
    return float(value)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name}={value!r} must be True or False.")
    return bool(value)


def either(**names: Any) -> Any:
    """Returns the value of a setting that has two names, of which at most one may be given."""
    given = {name: value for name, value in names.items() if value is not None}
    if len(given) > 1:
        both = " and ".join(f"{name}={value!r}" for name, value in given.items())
        raise UsageError(f"{both} are two names for one setting. Give one of them.")
    return next(iter(given.values()), None)

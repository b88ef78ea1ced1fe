"""A model's settings once arguments and gin have been ranked, each checked on its own."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from mtf_model.errors import (
    UsageError,
    check_flag,
    is_number,
    one_of,
    positive_number,
    whole_number,
)
from mtf_model.plan import limits, mesh
from mtf_model.plan.batch import Lengths, parse_lengths
from mtf_model.plan.partition import Partition, check_partition
from mtf_model.plan.precision import ACTIVATION_FORMATS, FORMATS, QUANTIZED_FORMATS

MODEL_TYPES = ("bitransformer", "lm", "delimited_lm", "aligned")
RUNTIMES = ("auto", "xla", "estimator")
MAX_SEED = 2**31 - 1
_DEFAULT_RULES = mesh.parse_rules(mesh.DEFAULT_LAYOUT_RULES)
_DEFAULT_LENGTHS = parse_lengths(None)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that `MtfModel` documents. None stands for one that nobody gave."""

    tpu: str | None = None
    tpu_job_name: str | None = None
    tpu_zone: str | None = None
    gcp_project: str | None = None
    tpu_topology: str | None = None
    model_parallelism: Any = None
    ensemble_parallelism: int | None = None
    mesh_shape: mesh.Axes | None = None
    layout_rules: mesh.Rules = _DEFAULT_RULES
    mesh_devices: tuple[str, ...] | None = None
    runtime: str = "auto"
    autostack: bool = True
    fully_sharded: bool = False
    scan_layers: bool | None = None
    iterations_per_loop: int = 100
    coordinator: str | None = None
    hosts: int | None = None
    host_index: int | None = None

    model_type: str | None = None
    batch_size: Any = None
    sequence_length: Lengths = _DEFAULT_LENGTHS
    microbatches: int | None = None
    pipeline_stages: int | None = None
    partition: Partition | None = None
    ensemble_inputs: int | None = None
    precision: str | None = None
    weight_dtype: str = "float32"
    checkpoint_dtype: str = "float32"
    quantize: str | None = None
    seed: int | None = None

    learning_rate_schedule: Any = None
    optimizer: Callable[..., Any] | None = None
    variable_filter: str | Callable[[Any], Any] | None = None
    clip_gradient_norm: float | None = None
    predict_fn: Callable[..., Any] | None = None
    init_checkpoint: str | None = None
    keep_checkpoint_max: int | None = None
    save_checkpoints_steps: int = 5000
    log_every: int = 10
    validate_every: int | None = None
    validation_split: str = "validation"
    best_metric: str = "loss"
    patience: int | None = None
    callbacks: tuple[Callable[[dict[str, Any]], Any], ...] = ()
    profile: bool = False


NAMES = frozenset(field.name for field in dataclasses.fields(Settings))


def check_settings(values: Mapping[str, Any]) -> Settings:
    """Returns the settings in their one internal form, or raises for the first that is wrong."""
    settings = Settings(
        **{
            name: _CHECKS[name](name, value) if name in _CHECKS else value
            for name, value in values.items()
            if value is not None
        }
    )
    team = (settings.coordinator, settings.hosts, settings.host_index)
    if team != (None, None, None) and (None in team or (team[2] or 0) >= (team[1] or 0)):
        raise UsageError(
            f"coordinator, hosts and host_index are {team}. Give all three: the first host's "
            "address and a free port, the number of hosts, and this one's index, from 0."
        )
    return settings


def check_seed(name: str, value: Any) -> int:
    if whole_number(name, value, minimum=0) > MAX_SEED:
        raise UsageError(f"{name}={value} is too large. Use a number from 0 to {MAX_SEED}.")
    return int(value)


def _schedule(name: str, value: Any) -> Any:
    factors = value if isinstance(value, list | tuple) else [value]
    if not factors or not all(callable(f) or (is_number(f) and f >= 0) for f in factors):
        raise UsageError(
            f"{name}={value!r} must be a number that is not negative, a function of `step` such "
            "as those in mesh_tensorflow.transformer.learning_rate_schedules, or a list of both "
            "kinds to multiply."
        )
    if isinstance(value, list | tuple):
        return tuple(value)
    return value if callable(value) else float(value)


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise UsageError(f"{name}={value!r} must be a function or a class, not yet called.")
    return value


def _callbacks(name: str, value: Any) -> tuple[Any, ...]:
    callbacks = tuple(value if isinstance(value, list | tuple) else [value])
    for callback in callbacks:
        _function(name, callback)
        try:
            inspect.signature(callback, follow_wrapped=False).bind({})
        except TypeError:
            raise UsageError(
                f"{name} holds {callback!r}, which cannot be called with one argument. Give it "
                "one parameter, for the dict of a step's metrics."
            ) from None
        except ValueError:  # Some built-in functions do not say what they take.
            continue
    return callbacks


def _variable_filter(name: str, value: Any) -> Any:
    if callable(value):
        return value
    try:
        return re.compile(value).pattern
    except (re.error, TypeError) as error:
        raise UsageError(
            f"{name}={value!r} must be a regular expression or a function of a variable: {error}."
        ) from None


def _devices(name: str, value: Any) -> tuple[str, ...] | None:
    devices = value.split(",") if isinstance(value, str) else value
    if not isinstance(devices, list | tuple) or not all(isinstance(d, str) for d in devices):
        raise UsageError(f"{name}={value!r} must list device names, such as ['gpu:0', 'gpu:1'].")
    return tuple(devices) or None


def _format(name: str, value: Any) -> str:
    known = ACTIVATION_FORMATS if name == "precision" else FORMATS
    return one_of(name, getattr(value, "name", value), known)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "tpu": lambda _, value: value or None,
    "mesh_shape": lambda _, value: mesh.parse_axes(value),
    "layout_rules": lambda _, value: mesh.parse_rules(value),
    "mesh_devices": _devices,
    "runtime": functools.partial(one_of, known=RUNTIMES),
    "model_type": functools.partial(one_of, known=MODEL_TYPES),
    "sequence_length": lambda _, value: parse_lengths(value),
    "quantize": functools.partial(one_of, known=QUANTIZED_FORMATS),
    "seed": check_seed,
    "partition": check_partition,
    "host_index": functools.partial(whole_number, minimum=0),
    "callbacks": _callbacks,
    "learning_rate_schedule": _schedule,
    "variable_filter": _variable_filter,
    "clip_gradient_norm": positive_number,
    # As in TensorFlow's Saver, 0 keeps every checkpoint.
    "keep_checkpoint_max": lambda name, value: whole_number(name, value, minimum=0) or None,
    **dict.fromkeys(("autostack", "fully_sharded", "scan_layers", "profile"), check_flag),
    **dict.fromkeys(("optimizer", "predict_fn"), _function),
    **dict.fromkeys(("precision", "weight_dtype", "checkpoint_dtype"), _format),
    "microbatches": limits.MICROBATCHES.whole_number,
    "iterations_per_loop": limits.LOOP_STEPS.whole_number,
    "hosts": limits.HOSTS.whole_number,
    "pipeline_stages": limits.STAGES.whole_number,
    **dict.fromkeys(("ensemble_parallelism", "ensemble_inputs"), limits.MEMBERS.whole_number),
    **dict.fromkeys(("save_checkpoints_steps", "log_every"), whole_number),
    **dict.fromkeys(("validate_every", "patience"), whole_number),
}

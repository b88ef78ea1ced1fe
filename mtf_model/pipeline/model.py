"""`PipelineModel`, which trains any list of layers on arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np

from mtf_model import limits
from mtf_model.backends import hosts
from mtf_model.backends.interface import CompiledProgram
from mtf_model.backends.machine import ThisMachine, runtime_for
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.config import gin_internals
from mtf_model.config.bindings import Bindings
from mtf_model.config.declaration import Group, declaration_of
from mtf_model.config.plan import make_plan
from mtf_model.config.precedence import Request, configure
from mtf_model.config.settings import FIELDS, without_aliases
from mtf_model.data.stream import Position, TrainingBatch
from mtf_model.errors import UsageError, one_of
from mtf_model.io.messages import log
from mtf_model.io.storage import PathLike
from mtf_model.layers.options import Layers
from mtf_model.models.program import Batch, Dimensions, TracedGraph, signature_of, trace
from mtf_model.models.stages import trace_training
from mtf_model.models.train_step import TrainStep
from mtf_model.models.weights import fitted
from mtf_model.pipeline.specs import Apply, ListNetwork
from mtf_model.planner.pipeline import StageEstimate, stage_figures
from mtf_model.train.failures import explaining_failures
from mtf_model.train.frozen import FrozenWeights
from mtf_model.train.result import TrainResult
from mtf_model.train.run import Run
from mtf_model.train.start import find_start
from mtf_model.train.trainer import Trainer

_LAYER_OPTIONS = ("recompute", "recompute_group", "split_saved_inputs", "offload_saved_inputs")
_SETTING_GROUPS = (Group.HARDWARE, Group.MESH, Group.TRAINING, Group.COMPILING)
# These are for text, or for a TPU that only the estimator backend can reach.
_NOT_FOR_ARRAYS = ("add_tokens", "sequence_parallelism", "tpu_job_name", "tpu_zone", "gcp_project")
_SETTINGS = (
    *(
        name
        for name, field in FIELDS.items()
        if declaration_of(field).group in _SETTING_GROUPS and name not in _NOT_FOR_ARRAYS
    ),
    *("batch_size", "seed", "learning_rate_schedule", "save_checkpoints_steps"),
    *("log_every", "callbacks", "profile"),
)
_DEFAULT_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class _Arrays:
    """Features with one example to a row, flattened, and the dimensions that each example had."""

    rows: Mapping[str, np.ndarray]
    dimensions: Mapping[str, Dimensions]

    @classmethod
    def of(
        cls, inputs: Any, input_dims: Sequence[str], labels: Any, label_dims: Sequence[str]
    ) -> "_Arrays":
        rows, dimensions = {}, {}
        given = [("inputs", "input", inputs, input_dims), ("targets", "label", labels, label_dims)]
        for feature, word, values, names in given[: 1 if labels is None else 2]:
            array = np.asarray(values)
            if array.ndim != len(names) + 1 or not len(array) or array.dtype.kind not in "biuf":
                raise UsageError(
                    f"{word}s have shape {array.shape} and dtype {array.dtype}. Give numbers, with "
                    f"one axis of examples and one for each of {word}_dims={list(names)}."
                )
            dtype = np.float32 if array.dtype.kind == "f" else np.int32
            rows[feature] = array.reshape(len(array), -1).astype(dtype, copy=False)
            dimensions[feature] = tuple(zip(names, array.shape[1:], strict=True))
        if len({len(array) for array in rows.values()}) > 1:
            raise UsageError(
                f"There are {len(inputs)} inputs and {len(labels)} labels. Give as many of each."
            )
        return cls(rows, dimensions)

    def __len__(self) -> int:
        return len(self.rows["inputs"])

    def at(self, indices: Any) -> Batch:
        return {name: array[indices] for name, array in self.rows.items()}

    def shuffled(self, batch_size: int, seed: int, start: Position) -> Iterator[TrainingBatch]:
        """Yields batches for ever, from `start`. Each epoch has an order of its own."""
        done = start.examples
        order = functools.lru_cache(2)(
            lambda n: np.random.default_rng([seed, n]).permutation(len(self))
        )
        while True:
            places = (divmod(n, len(self)) for n in range(done, done + batch_size))
            done += batch_size
            yield _Examples(
                self.at([order(epoch)[n] for epoch, n in places]), Position(examples=done)
            )


class _Examples(TrainingBatch):
    """A batch with no padding, in which an example counts as one token."""

    @property
    def tokens(self) -> int:
        return len(self.features["inputs"])

    @property
    def places(self) -> int:
        return self.tokens


@gin.configurable
class PipelineModel:
    """Trains, evaluates and runs a list of Mesh TensorFlow layers that lives in `model_dir`.

    Args:
        model_dir: Where checkpoints and `metrics.jsonl` go.
        layers: `LayerSpec`s, `TiedLayerSpec`s and plain functions. Each takes what the one before
            it returns: a tensor, or a tuple of them.
        loss_fn: Takes the last layer's result and the labels, and returns a loss for each example,
            or for each part of one. The objective is their mean.
        input_dims: Names for the axes of one example's input.
        label_dims: The same for its label.
        loss_mask: Takes the labels, and returns a weight for each loss, such as 0 for padding.
        settings: `MtfModel`'s settings for hardware, the mesh and training, and the options of
            `Layers` for recomputation. docs/pipelines.md lists them.
    """

    def __init__(
        self,
        model_dir: PathLike,
        layers: Sequence[Callable[[Any], Any]],
        loss_fn: Callable[[Any, Any], Any],
        input_dims: Sequence[str],
        label_dims: Sequence[str] = (),
        loss_mask: Callable[[Any], Any] | None = None,
        **settings: Any,
    ) -> None:
        for name in settings:
            one_of("PipelineModel's setting", name, (*_SETTINGS, *_LAYER_OPTIONS))
        wrong = [item for item in layers if not callable(item) or isinstance(item, type)]
        if wrong or not layers:
            raise UsageError(
                f"layers holds {wrong}. Each must be a LayerSpec(cls, ...) or a function."
            )
        limits.LAYERS.check_total("The list of layers", len(layers))
        self._directory = ModelDirectory(model_dir)
        self._definition = (list(layers), loss_fn, loss_mask)
        self._input_dims, self._label_dims = input_dims, label_dims
        self._options = Layers(**{n: settings.pop(n) for n in _LAYER_OPTIONS if n in settings})
        self._bindings = Bindings(*gin_internals.global_bindings())
        given = {name: value for name, value in settings.items() if value is not None}
        arguments, no_gin = (
            {"batch_size": _DEFAULT_BATCH_SIZE, **without_aliases(given)},
            Bindings(),
        )
        self._settings = configure(Request(arguments, no_gin, no_gin, no_gin), None).settings
        self._plan = make_plan(self._settings, ThisMachine())
        if self._plan.runtime != "xla":
            raise UsageError("A PipelineModel runs only on the xla runtime. Set runtime='xla'.")
        self._plan.check_devices(hosts.count())
        self._runtime = runtime_for(self._plan, self._settings, self._directory.path)
        self._programs: dict[Any, tuple[TracedGraph, CompiledProgram]] = {}

    @quiet_loggers()
    def train(self, inputs: Any, labels: Any, steps: int) -> TrainResult:
        """Trains up to the step `steps` on shuffled arrays. Called again, it resumes."""
        directory, settings = self._directory, self._settings
        examples = self._arrays(inputs, labels)
        directory.check_writable()
        hosts.check_same_batch(examples.rows)
        start = find_start(directory, None)
        traced = self._trace(examples, limits.STEPS.whole_number("steps", steps, minimum=0))
        seed = start.seed(settings)
        run = Run(
            directory,
            self._plan,
            settings,
            start,
            steps,
            traced,
            start.weights(traced.variables, self._bindings, seed),
            FrozenWeights(directory.path),
            record={"seed": seed},
            write_config=directory.describe_as_list,
            epoch_size=len(examples),
        )
        if result := run.earlier_result():
            return result
        position = Position(examples=start.record.get("data", {}).get("examples", 0))
        batches_from = functools.partial(examples.shuffled, self._plan.batch_size, seed)
        with explaining_failures(self._plan), Trainer.open(run) as trainer:
            for notice in self._plan.notices:
                log.warning(notice)
            log.info(start.provenance)
            trainer.train(batches_from(position), position, batches_from)
        return trainer.result

    def predict(self, inputs: Any, checkpoint_step: int = -1) -> Any:
        """Returns the last layer's result for each input, as an array or a tuple of them."""
        outputs = self._apply(self._arrays(inputs, None), checkpoint_step)
        return outputs["000"] if len(outputs) == 1 else tuple(outputs[n] for n in sorted(outputs))

    def eval(self, inputs: Any, labels: Any, checkpoint_step: int = -1) -> dict[str, float]:
        """Returns the mean `loss`."""
        outputs = self._apply(self._arrays(inputs, labels), checkpoint_step)
        return {
            "loss": float(outputs["losses"].sum(dtype=float) / outputs["counts"].sum(dtype=float))
        }

    @quiet_loggers()
    def plan(self, inputs: Any, labels: Any) -> StageEstimate:
        """Returns each stage's layers and memory for examples like these. It prints as a table."""
        if self._plan.stages == 1:
            raise UsageError("plan shows the stages of a pipeline. Give pipeline_stages above 1.")
        traced = self._trace(self._arrays(inputs, labels), 1)
        return StageEstimate(stage_figures(traced, self._settings.fully_sharded))

    def _arrays(self, inputs: Any, labels: Any) -> _Arrays:
        return _Arrays.of(inputs, self._input_dims, labels, self._label_dims)

    def _network(self, examples: _Arrays) -> ListNetwork:
        (layers, loss_fn, loss_mask), plan = self._definition, self._plan
        return ListNetwork(
            layers,
            loss_fn,
            loss_mask,
            examples.dimensions,
            self._options,
            self._bindings,
            plan.mesh,
            plan.precision,
        )

    def _trace(self, examples: _Arrays, last_step: int) -> TracedGraph:
        settings, plan = self._settings, self._plan
        microbatches = settings.microbatches or plan.enough_microbatches()
        network = self._network(examples)
        step = TrainStep.of(network, settings, microbatches, 0, last_step, ListNetwork.losses)
        signature = signature_of(examples.at([0] * plan.batch_size))
        return trace_training(step, signature, plan, settings.partition)

    @quiet_loggers()
    def _apply(self, examples: _Arrays, checkpoint_step: int) -> dict[str, np.ndarray]:
        hosts.check_same_batch(examples.rows)
        step = hosts.broadcast("checkpoint", lambda: self._directory.nearest(checkpoint_step))
        weights = self._directory.open(step).weights
        rows = np.arange(self._plan.batch_size)
        signature = signature_of(examples.at(rows * 0))
        key = repr((signature, examples.dimensions))
        if key not in self._programs:
            traced = trace(Apply(self._network(examples)), signature)
            self._programs[key] = (traced, self._runtime.compile(traced))
        traced, runner = self._programs[key]
        weights = fitted(traced.variables, weights, seed=0)
        parts = [
            runner(weights, examples.at((start + rows) % len(examples)), 0, 0)
            for start in range(0, len(examples), len(rows))
        ]
        return {n: np.concatenate([part[n] for part in parts])[: len(examples)] for n in parts[0]}

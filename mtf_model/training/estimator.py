"""The `TPUEstimator` that `MtfModel.estimator` hands to users, to be fed by their own `input_fn`.

It takes and returns the same features as the original's.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.assembly.spec import ModelSpec
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.graph.outline import Variables
from mtf_model.graph.program import signature_of
from mtf_model.graph.weights import Weights
from mtf_model.inference.decoding import Decoding
from mtf_model.inference.estimator import InferenceModel
from mtf_model.runtime.estimator.factory import make_estimator
from mtf_model.runtime.estimator.training import training_spec
from mtf_model.training.run import Run
from mtf_model.training.start import Start


@dataclasses.dataclass
class _TrainCall:
    """The arguments of the current call of `train`, which Estimator does not pass to `model_fn`."""

    steps: int | None = None
    max_steps: int | None = None
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


def standalone_estimator(
    directory: ModelDirectory,
    spec: ModelSpec,
    find_start: Callable[[], Start],
    decoding: Decoding,
    scores: bool,
) -> Any:
    """Returns the Estimator. With `scores`, its predictions are log-likelihoods of targets."""
    call = _TrainCall()

    def unsaved(variables: Variables, seed: int) -> tuple[Weights, int]:
        start = find_start()
        return start.state(variables, spec.network.bindings, seed), start.step

    inference = InferenceModel(spec, decoding, scores, unsaved)

    def model_fn(features: dict[str, Any], mode: str, params: Mapping[str, Any]) -> Any:
        if mode != tf.estimator.ModeKeys.TRAIN:
            return inference.model_fn(features, mode, params)
        features, start = inference.shaped(features, mode), find_start()
        last_step = call.max_steps if call.steps is None else start.step + call.steps
        run = Run(directory, spec, start)
        training = run.for_own_batches(signature_of(features), last_step, call.cleanup)
        return training_spec(training, features, spec.settings, params)

    estimator = make_estimator(model_fn, spec.settings, directory.path, spec.plan.batch_size)
    train = estimator.train

    def train_to_a_known_step(
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        with quiet_loggers(), contextlib.ExitStack() as call.cleanup:
            call.steps, call.max_steps = steps, max_steps
            return train(input_fn, hooks, steps, max_steps, saving_listeners)

    # The schedule needs to know where a run ends, and Estimator forbids subclasses to override.
    estimator.train = train_to_a_known_step
    return estimator

"""The `TPUEstimator` that `MtfModel.estimator` hands to users, to be fed by their own `input_fn`.

It takes and returns the same features as the original t5's Estimator.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.backends.estimator.estimator_internals import around_train
from mtf_model.backends.estimator.factory import make_estimator
from mtf_model.backends.estimator.training import training_spec
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.generate.decoding import choose_decoding
from mtf_model.generate.estimator import InferenceModel
from mtf_model.io.messages import log
from mtf_model.io.storage import PathLike
from mtf_model.loader.workspace import Workspace
from mtf_model.models.program import Variables, signature_of
from mtf_model.models.weights import Weights
from mtf_model.train.launch import initial_checkpoint, make_run
from mtf_model.train.resuming import objective_record
from mtf_model.train.start import Start, find_start
from mtf_model.train.trainer import Trainer


@dataclasses.dataclass
class _TrainCall:
    """The arguments of the current call of `train`, which Estimator does not pass to `model_fn`."""

    steps: int | None = None
    max_steps: int | None = None
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


def standalone_estimator(
    workspace: Workspace,
    vocabulary: Any,
    init_checkpoint: PathLike | None,
    scores: bool,
    on_one_cpu: bool,
    lengths: Any,
) -> Any:
    """Returns the Estimator. With `scores`, its predictions are log-likelihoods of targets."""
    directory = workspace.directory
    directory.check_folders()
    pretrained = initial_checkpoint(workspace, init_checkpoint)

    def start_now() -> Start:
        chosen = workspace.builder.settings().keep_layers
        return find_start(directory, pretrained).with_layers(chosen)

    trained = start_now().model
    spec = workspace.builder.for_estimator(trained, vocabulary, on_one_cpu, lengths)
    call = _TrainCall()

    def unsaved(variables: Variables, seed: int) -> tuple[Weights, int]:
        start = start_now()
        return start.weights(variables, spec.network.bindings, seed), start.step

    inference = InferenceModel(spec, choose_decoding(spec), scores, unsaved)

    def model_fn(features: dict[str, Any], mode: str, params: Mapping[str, Any]) -> Any:
        if mode != tf.estimator.ModeKeys.TRAIN:
            return inference.model_fn(features, mode, params)
        features, start = inference.shaped(features, mode), start_now()
        last_step = call.max_steps if call.steps is None else start.step + call.steps
        record = objective_record(directory.path, start, spec)
        run = make_run(directory, spec, start, signature_of(features), last_step, record)
        trainer = call.cleanup.enter_context(Trainer.open(run))
        log.info(start.provenance)
        return training_spec(trainer.training, trainer, features, spec.settings, params)

    estimator = make_estimator(model_fn, spec.settings, directory.path, spec.plan.batch_size)

    @contextlib.contextmanager
    def noting_the_last_step(steps: int | None, max_steps: int | None) -> Iterator[None]:
        with quiet_loggers(), contextlib.ExitStack() as call.cleanup:
            call.steps, call.max_steps = steps, max_steps
            yield

    # The learning rate schedule needs to know where a run ends.
    around_train(estimator, noting_the_last_step)
    return estimator

"""A training step as an EstimatorSpec, with the hook that calls the `Trainer` after each step."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.backends.estimator.estimator_internals import before_closing
from mtf_model.backends.estimator.lowering import Lowered, lower
from mtf_model.backends.interface import TrainerHooks, Training
from mtf_model.config.settings import Settings
from mtf_model.errors import TrainingError
from mtf_model.models.weights import Weights


def training_spec(
    training: Training,
    trainer: TrainerHooks,
    features: Mapping[str, Any],
    settings: Settings,
    params: Mapping[str, Any],
) -> Any:
    """Returns what a `model_fn` returns in training mode."""
    global_step = tf.train.get_global_step()
    step = global_step.read_value()
    begun = None
    if not params.get("use_tpu"):
        features, begun = _noting_the_step(features, step)
    lowered = lower(training.traced.program, features, step, training.seed, settings, params)

    # A TPU returns to the host only once a loop, so each step leaves its outputs in a row here.
    rows = settings.iterations_per_loop
    with mtf.utils.outside_all_rewrites():
        history = tf.get_local_variable(
            "step_outputs",
            [rows, len(lowered.outputs)],
            initializer=tf.zeros_initializer(),
            use_resource=True,
        )
        hook = _TrainerHook(training, trainer, lowered, history, begun)
    this_row = tf.equal(tf.range(rows), tf.cast(step % rows, tf.int32))[:, tf.newaxis]
    record = history.assign(
        tf.where_v2(this_row, tf.stack(list(lowered.outputs.values())), history)
    )

    # The schedule and the optimizer read the step, so it advances only after they are done.
    with tf.control_dependencies([record, *lowered.updates]):
        train_op = tf.group(global_step.assign_add(1))

    # Estimator would stop at a NaN without naming the step or the checkpoints. It lets infinity
    # pass, so the trainer can report both.
    objective = lowered.outputs["objective"]
    return tf.estimator.tpu.TPUEstimatorSpec(
        tf.estimator.ModeKeys.TRAIN,
        loss=tf.where(tf.is_nan(objective), float("inf"), objective),
        train_op=train_op,
        scaffold_fn=lambda: lowered.scaffold(hook.initial_weights),
        training_hooks=[hook],
    )


def _noting_the_step(features: Mapping[str, Any], step: Any) -> tuple[dict[str, Any], Any]:
    """Returns the features, and a variable that records each step's number as the step begins.

    If that variable is ahead of the global step after an error, the weights may be partly updated.
    """
    begun = tf.get_local_variable(
        "step_begun", [], step.dtype, initializer=tf.zeros_initializer(), use_resource=True
    )
    with tf.control_dependencies(features.values()):
        note = begun.assign(step + 1, read_value=False)
    with tf.control_dependencies([note]):
        return {name: tf.identity(value) for name, value in features.items()}, begun


class _TrainerHook(tf.train.CheckpointSaverHook):  # type: ignore[misc]
    """Calls the trainer after each step or TPU loop. Its base class keeps out Estimator's saver."""

    def __init__(
        self, training: Training, trainer: TrainerHooks, lowered: Lowered, history: Any, begun: Any
    ) -> None:
        # Estimator appends its caller's `saving_listeners` to this same list.
        self._saving_listeners = [mtf.MtfCheckpointSaverListener(lowered.lowering)]
        super().__init__("", save_steps=1, listeners=self._saving_listeners)
        self._training = training
        self._trainer = trainer
        self._lowered = lowered
        self._history = history
        self._begun = begun
        self._is_over = False
        self._global_step = tf.train.get_global_step()
        self._step = self._paused_at = training.first_step

    def initial_weights(self, checkpoint_path: str | None) -> tuple[Weights, int]:
        """Returns the weights and step to start from. A restart after a lost session is refused."""
        if self._step > self._training.first_step:
            raise TrainingError(
                f"The session was lost after step {self._step}, as when a TPU is preempted. Run "
                "again to go on from the last checkpoint."
            )
        return self._training.weights, self._training.first_step

    def begin(self) -> None:
        for listener in self._saving_listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        # On a TPU an error leaves the cores inside their loop, where no weights can be read.
        if self._begun is not None:
            before_closing(session, functools.partial(self._save_after_an_error, session))

    def before_run(self, run_context: Any) -> None:
        pass

    def after_run(self, run_context: Any, run_values: Any) -> None:
        session, previous = run_context.session, self._step
        self._log_steps(session)
        if self._trainer.needs_weights(previous, self._step):
            self._is_over = not self._pass_weights(session, self._trainer.save_and_validate)
            if self._is_over:
                run_context.request_stop()

    def end(self, session: Any) -> None:
        if not self._is_over:
            self._pass_weights(session, self._trainer.save_last)
            self._is_over = True
        for listener in self._saving_listeners:
            listener.end(session, self._step)

    def _log_steps(self, session: Any) -> None:
        previous = self._step
        step, history = session.run([self._global_step, self._history])
        self._step = int(step)
        for done in range(previous + 1, self._step + 1):
            row = history[(done - 1) % len(history)].tolist()
            outputs = dict(zip(self._lowered.outputs, row, strict=True))
            self._trainer.log_step(done, outputs)

    def _pass_weights(self, session: Any, receive: Callable[[int, Weights], bool | None]) -> bool:
        """Calls `receive` between the saving listeners' calls. Returns whether training goes on."""
        step = self._step
        listeners = self._saving_listeners if step != self._paused_at else []
        self._paused_at = step
        for listener in listeners:
            listener.before_save(session, step)
        go_on = receive(step, self._lowered.read(session, step))
        stop_requests = [listener.after_save(session, step) for listener in listeners]
        return bool(go_on) and not any(stop_requests)

    def _save_after_an_error(self, session: Any) -> None:
        """Saves the last complete step if a hook, a listener, the data or the session fails."""
        with contextlib.suppress(tf.errors.OpError):
            if self._is_over or session.run(self._begun) > session.run(self._global_step):
                return
            self._log_steps(session)
            # The first listener is Mesh TensorFlow's, which brings the master variables up to date.
            self._saving_listeners[0].before_save(session, self._step)
            self._trainer.save_last(self._step, self._lowered.read(session, self._step))

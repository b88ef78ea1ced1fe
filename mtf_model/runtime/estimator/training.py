"""A training step as an EstimatorSpec, with the hook that reports to the training loop."""

from collections.abc import Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.plan.settings import Settings
from mtf_model.runtime.estimator.lowering import Lowered, lower
from mtf_model.runtime.interface import Training


def training_spec(
    training: Training, features: Mapping[str, Any], settings: Settings, params: Mapping[str, Any]
) -> Any:
    global_step = tf.train.get_global_step()
    step = global_step.read_value()
    lowered = lower(training.outline.program, features, step, training.seed, settings, params)

    # A TPU returns to the host only once a loop, so each step leaves its outputs in a row here.
    rows = settings.iterations_per_loop
    with mtf.utils.outside_all_rewrites():
        history = tf.get_local_variable(
            "step_outputs",
            [rows, len(lowered.outputs)],
            initializer=tf.zeros_initializer(),
            use_resource=True,
        )
        reporter = _Reporter(training, lowered, history)
    this_row = tf.equal(tf.range(rows), tf.cast(step % rows, tf.int32))[:, tf.newaxis]
    record = history.assign(
        tf.where_v2(this_row, tf.stack(list(lowered.outputs.values())), history)
    )

    # The schedule and the optimizer read the step, so it advances only after they are done.
    with tf.control_dependencies([record, *lowered.updates]):
        train_op = tf.group(global_step.assign_add(1))

    # Estimator stops at a NaN with no word of the step or the checkpoints. The observer has both.
    objective = lowered.outputs["objective"]
    return tf.estimator.tpu.TPUEstimatorSpec(
        tf.estimator.ModeKeys.TRAIN,
        loss=tf.where(tf.is_nan(objective), float("inf"), objective),
        train_op=train_op,
        scaffold_fn=lambda: lowered.scaffold(lambda _: (training.state, training.first_step)),
        training_hooks=[reporter],
    )


class _Reporter(tf.train.CheckpointSaverHook):  # type: ignore[misc]
    """Hands outputs and state to the observer. Its type keeps Estimator from adding a saver."""

    def __init__(self, training: Training, lowered: Lowered, history: Any) -> None:
        # Estimator appends its caller's `saving_listeners` to this same list.
        self._saving_listeners = [mtf.MtfCheckpointSaverListener(lowered.lowering)]
        super().__init__("", save_steps=1, listeners=self._saving_listeners)
        self._training = training
        self._lowered = lowered
        self._history = history
        self._global_step = tf.train.get_global_step()
        self._step = self._paused_at = training.first_step

    def begin(self) -> None:
        for listener in self._saving_listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        pass

    def before_run(self, run_context: Any) -> None:
        pass

    def after_run(self, run_context: Any, run_values: Any) -> None:
        observer, previous = self._training.observer, self._step
        step, history = run_context.session.run([self._global_step, self._history])
        self._step = int(step)
        for done in range(previous + 1, self._step + 1):
            row = history[(done - 1) % len(history)].tolist()
            observer.step_done(done, dict(zip(self._lowered.outputs, row, strict=True)))
        last = self._step >= self._training.last_step
        if (last or observer.wants_state(previous, self._step)) and not self._pause(
            run_context.session
        ):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if self._paused_at != self._step:
            self._pause(session)
        for listener in self._saving_listeners:
            listener.end(session, self._step)

    def _pause(self, session: Any) -> bool:
        step = self._paused_at = self._step
        for listener in self._saving_listeners:
            listener.before_save(session, step)
        go_on = self._training.observer.paused(step, self._lowered.read(session, step))
        stop_requests = [listener.after_save(session, step) for listener in self._saving_listeners]
        return go_on and not any(stop_requests)

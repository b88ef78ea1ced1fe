"""Makes a `TPUEstimator` for a model's hardware."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.compat.estimator_hooks import build_with_v1_loops
from mtf_model.errors import UsageError
from mtf_model.plan.mesh import parse_device
from mtf_model.plan.settings import Settings
from mtf_model.runtime.estimator.cloud_tpu import find_tpu


def make_estimator(
    model_fn: Callable[..., Any],
    settings: Settings,
    model_dir: str,
    batch_size: int,
) -> Any:
    tpu = tf.estimator.tpu
    config = tpu.RunConfig(
        cluster=find_tpu(settings) if settings.tpu else None,
        model_dir=model_dir,
        session_config=_session_config(settings),
        tf_random_seed=settings.seed,
        save_checkpoints_steps=settings.save_checkpoints_steps,
        keep_checkpoint_max=settings.keep_checkpoint_max,
        # The training loop keeps the records, in the same way for both runtimes.
        save_summary_steps=0,
        log_step_count_steps=None,
        tpu_config=tpu.TPUConfig(
            tpu_job_name=settings.tpu_job_name,
            iterations_per_loop=settings.iterations_per_loop,
            num_cores_per_replica=1,
            # Every core gets the whole batch, and Mesh TensorFlow slices it.
            per_host_input_for_training=tpu.InputPipelineConfig.BROADCAST,
        ),
    )
    estimator = tpu.TPUEstimator(
        model_fn=model_fn,
        config=config,
        params={},
        use_tpu=bool(settings.tpu),
        train_batch_size=batch_size,
        eval_batch_size=batch_size,
        predict_batch_size=batch_size,
        export_to_tpu=False,
    )
    if settings.tpu:
        build_with_v1_loops(estimator)
    return estimator


def _session_config(settings: Settings) -> Any:
    config = tf.ConfigProto(allow_soft_placement=True)
    # On a TPU, XLA does the optimizing, and Grappler only adds minutes to the start.
    config.graph_options.rewrite_options.disable_meta_optimizer = bool(settings.tpu)
    gpus = len(tf.config.list_physical_devices("GPU"))
    for name in filter(None, settings.mesh_devices or ()):
        device = parse_device(name)
        if not device or (device[0] == "gpu" and device[1] >= gpus):
            raise UsageError(
                f"mesh_devices names {name!r}, which is not a device here: TensorFlow finds "
                f"{gpus} GPUs. Use names such as 'gpu:0' or 'cpu:0'."
            )
        if device[0] == "cpu":
            config.device_count["CPU"] = max(config.device_count["CPU"], device[1] + 1)
    return config

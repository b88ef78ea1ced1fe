"""Finds a Cloud TPU by name or address, and makes a `TPUEstimator` for a model's hardware."""

import os
import socket
import threading
import urllib.parse
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.backends.estimator.estimator_internals import build_with_v1_loops, state_and_health
from mtf_model.config.settings import Settings
from mtf_model.errors import UsageError
from mtf_model.parallel.mesh import parse_device

_SECONDS_TO_ANSWER = 30.0


def _find_tpu(settings: Settings) -> Any:
    """Returns a `TPUClusterResolver` for a TPU that is ready and that answers.

    The client has no timeouts, so the search runs in a daemon thread that can be abandoned.
    """
    outcome: list[Any] = []

    def search() -> None:
        try:
            outcome.append(_resolve(settings))
        except Exception as error:
            outcome.append(error)

    seconds = float(os.environ.get("MTF_MODEL_TPU_TIMEOUT", _SECONDS_TO_ANSWER))
    thread = threading.Thread(target=search, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        raise UsageError(
            f"tpu={settings.tpu!r} gave no answer in {seconds:g} seconds. Check tpu_zone, "
            "gcp_project and the network, or allow longer with MTF_MODEL_TPU_TIMEOUT."
        )
    if isinstance(outcome[0], Exception):
        raise _explained(outcome[0], settings) from None
    return outcome[0]


def _resolve(settings: Settings) -> Any:
    name = str(settings.tpu)
    is_named = name != "local" and not name.startswith("grpc://")
    is_off_cloud = os.environ.get("NO_GCE_CHECK", "").lower() == "true"
    if is_named and is_off_cloud and not (settings.tpu_zone and settings.gcp_project):
        raise UsageError(
            f"tpu={name!r} is a name, and outside Google Cloud nothing says where it is. Give "
            "tpu_zone and gcp_project."
        )
    if name == "local" and not tf.config.list_physical_devices("TPU"):
        raise UsageError(
            f"tpu='local' cannot run on the estimator runtime: TensorFlow {tf.__version__} finds "
            "no TPU here, and its usual builds cannot load libtpu. Use runtime='xla'."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
        name, settings.tpu_zone, settings.gcp_project, service=_api() if is_named else None
    )
    if is_named:
        state, health = state_and_health(resolver)
        if state != "READY":
            gone = state in ("PREEMPTED", "TERMINATED")
            advice = "Delete it and create it again" if gone else "Start it, or wait for it"
            raise UsageError(
                f"The TPU {name!r} is {state}, and not READY. {advice}, then give the same "
                "command: the run goes on from its last checkpoint."
            )
        if health not in (None, "HEALTHY", "HEALTH_UNSPECIFIED"):
            raise UsageError(f"The TPU {name!r} is {health}. Wait for it, or restart it.")
    if name != "local":
        # TensorFlow would try an address that does not answer for an hour.
        address = urllib.parse.urlsplit(resolver.master())
        try:
            socket.create_connection((address.hostname, address.port)).close()
        except OSError as error:
            raise UsageError(
                f"tpu={name!r} does not answer at {address.netloc}: {error.strerror}. Check the "
                "address, that this machine is on the TPU's network, and that the TPU's image runs "
                "a TensorFlow server. Or run on the TPU's own hosts, with scripts/launch-tpu."
            ) from None
    return resolver


def _api() -> Any:
    """Returns version 2 of the Cloud TPU API. By default the client calls the retired v1."""
    from googleapiclient import discovery
    from oauth2client.client import GoogleCredentials

    return discovery.build(
        "tpu",
        "v2",
        credentials=GoogleCredentials.get_application_default(),
        discoveryServiceUrl=os.environ.get("TPU_API_DISCOVERY_URL", discovery.V2_DISCOVERY_URI),
        cache_discovery=False,
    )


def _explained(error: Exception, settings: Settings) -> UsageError:
    if isinstance(error, UsageError):
        return error
    said, name = " ".join(str(error).split()), settings.tpu
    if isinstance(error, ImportError) or "cloud-tpu-client" in said:
        return UsageError(f"tpu={name!r} is a name, which needs the `cloud` extra. Install it.")
    if "Credentials" in type(error).__name__ or any(f"HttpError {n}" in said for n in (401, 403)):
        return UsageError(
            f"There are no credentials that may use the TPU {name!r}. Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        )
    if "HttpError 404" in said:
        return UsageError(
            f"There is no TPU named {name!r} in tpu_zone={settings.tpu_zone!r} and "
            f"gcp_project={settings.gcp_project!r}. Check all three."
        )
    return UsageError(f"tpu={name!r} cannot be found: {said}. Check tpu_zone and gcp_project.")


def make_estimator(
    model_fn: Callable[..., Any],
    settings: Settings,
    model_dir: str,
    batch_size: int,
) -> Any:
    tpu = tf.estimator.tpu
    config = tpu.RunConfig(
        cluster=_find_tpu(settings) if settings.tpu else None,
        model_dir=model_dir,
        session_config=_session_config(settings),
        tf_random_seed=settings.seed,
        save_checkpoints_steps=settings.save_checkpoints_steps,
        keep_checkpoint_max=settings.keep_checkpoint_max,
        # `Trainer` writes the logs and summaries, in the same way for both backends.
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

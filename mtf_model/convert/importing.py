"""Writes a model from another format or directory into a model directory of its own."""

from mtf_model.assembly.spec import ModelSpec
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.errors import UsageError
from mtf_model.graph.score import outline_of_weights
from mtf_model.graph.weights import fitted
from mtf_model.system.notices import log


def check_is_free(directory: ModelDirectory, source: object) -> None:
    directory.check_writable()
    if directory.steps():
        raise UsageError(
            f"model_dir={directory.path!r} holds a model already, which importing {source} would "
            "replace. Choose a new model_dir."
        )


def write_import(
    directory: ModelDirectory, spec: ModelSpec, model: TrainedModel, origin: str
) -> None:
    """Saves the model at step 0, once its graph is seen to use every tensor and lack none."""
    variables = outline_of_weights(spec.network).variables
    weights = fitted(variables, model.weights, seed=0)
    try:
        directory.describe(spec.operative_config, spec.vocabularies)
        directory.save(
            0, weights, spec.plan.precision.checkpoints, {"run_start": 0, "origin": origin}
        )
    except OSError as error:
        raise UsageError(
            f"{directory.path} cannot be written: {error}. Make room, and try again."
        ) from None
    parameters = sum(variable.size for variable in variables.values())
    log.info(
        f"Imported {parameters:,} parameters from {model.weights.origin} into {directory.path}."
    )

"""A model as a list of layers, which `PipelineModel` cuts into stages. See docs/pipelines.md."""

from mtf_model.pipeline.model import PipelineModel
from mtf_model.pipeline.specs import LayerSpec, TiedLayerSpec, is_training, weight

__all__ = ["LayerSpec", "PipelineModel", "TiedLayerSpec", "is_training", "weight"]

"""Which models the engine can drive. The others are decoded by a loop inside their graph."""

from mtf_model.config import selectors
from mtf_model.generate.engine.programs import programs_of
from mtf_model.loader.loaded_model import LoadedModel

_BEAM_SEARCH = "mesh_tensorflow.beam_search.beam_search"
# The arguments of Mesh TensorFlow's loops that the engine lacks, with the values that it assumes.
_ASSUMED = {
    (selectors.SAMPLE, "stop_at_token"): 1,
    (selectors.SAMPLE, "bos_id"): 0,
    (_BEAM_SEARCH, "eos_id"): 1,
    (_BEAM_SEARCH, "num_prefilter"): None,
}


def why_no_engine(model: LoadedModel) -> str | None:
    """Returns what keeps the engine from driving a model, as a clause, or None."""
    spec, network = model.spec, model.spec.network
    if spec.plan.runtime != "xla":
        return f"runtime={spec.plan.runtime!r} decodes inside its graph"
    if spec.settings.predict_fn:
        return "predict_fn does the decoding"
    if network.model_type != "bitransformer" and not network.continues_prompts:
        return f"model_type={network.model_type!r} is decoded inside its graph"
    for (selector, name), assumed in _ASSUMED.items():
        if (value := network.bindings.take(selector, name, assumed)) != assumed:
            return f"{selector}.{name} = {value!r} needs Mesh TensorFlow's own loop"
    return programs_of(model).obstacle

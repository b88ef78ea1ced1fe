"""Compiles a lowered program for a placement, with or without the devices being there."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch
from mtf_model.layers.markers import ToHost
from mtf_model.runtime.xla.lowering import lower_inference, lower_training
from mtf_model.runtime.xla.placement import Placement, put
from mtf_model.runtime.xla.stacking import Stacks
from mtf_model.runtime.xla.weight_forms import Forms
from mtf_model.runtime.xla.weight_products import WeightProducts

Arrays = Mapping[str, Any]

# While it has room, the TPU's scheduler fetches offloaded tensors straight back.
_SPARING_MEMORY: dict[str, Any] = {"xla_tpu_scheduler_percent_shared_memory_limit": 1}


def compile_training(outline: Outline, placement: Placement, stacks: Stacks) -> jax.stages.Compiled:
    """Compiles `(buffers, batch, step, seed) -> (buffers, outputs)`, which reuses the buffers."""
    lowered = lower_training(outline, placement.platform)

    def train_step(buffers: Arrays, batch: Arrays, step: Any, seed: Any) -> tuple[Arrays, Arrays]:
        state = stacks.unstack(buffers)
        assigned, outputs = lowered.call(state, batch, step, seed)
        return stacks.stack({**state, **assigned}), outputs

    buffers = {
        name: abstract_variable(placement, stacks.dimensions(name), outline.variables[name].dtype)
        for name in stacks.members
    }
    results = ({name: buffer.sharding for name, buffer in buffers.items()}, placement.everywhere)
    jitted = jax.jit(train_step, out_shardings=results, donate_argnums=0, keep_unused=True)
    offloads = any(isinstance(operation, ToHost) for operation, _ in outline.operations)
    options = _SPARING_MEMORY if offloads and placement.platform == "tpu" else None
    return jitted.lower(buffers, *abstract_inputs(outline, placement)).compile(options)


def compile_inference(
    outline: Outline, placement: Placement, quantize: str | None = None
) -> tuple[jax.stages.Compiled, Forms]:
    """Compiles `(state, batch, step, seed) -> outputs`, and returns what `state` must hold."""
    products = WeightProducts(placement.is_one_cpu, quantize)
    forms = products.forms(outline)
    state = {
        key: abstract_variable(
            placement, form.dimensions(outline.variables[form.variable].dimensions), form.dtype
        )
        for key, form in forms.items()
    }
    lowered = lower_inference(outline, placement.platform, products, state)
    jitted = jax.jit(lowered.call, out_shardings=placement.everywhere, keep_unused=True)
    return jitted.lower(state, *abstract_inputs(outline, placement)).compile(), forms


def abstract_variable(placement: Placement, dimensions: Any, dtype: Any) -> jax.ShapeDtypeStruct:
    shape = [size for _, size in dimensions]
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placement.of_variable(dimensions))


def abstract_inputs(outline: Outline, placement: Placement) -> tuple[Arrays, Any, Any]:
    batch = {
        name: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=placement.of_feature(s.dimensions))
        for name, s in outline.signature.items()
    }
    scalar = jax.ShapeDtypeStruct((), np.int32, sharding=placement.everywhere)
    return batch, scalar, scalar


def placed_inputs(compiled: Any, batch: Batch, step: int, seed: int) -> Any:
    """Returns the batch, the step and the seed on the devices of a compiled program."""
    values = (dict(batch), np.asarray(step, np.int32), np.asarray(seed, np.int32))
    return jax.tree.map(put, values, tuple(compiled.input_shardings[0][1:]))

"""Applies `Layers` to the stacks that Mesh TensorFlow builds, mostly by editing their sublayers."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import gin
import mesh_tensorflow as mtf
import numpy as np
from mesh_tensorflow.transformer import transformer, transformer_layers

from mtf_model.errors import UsageError
from mtf_model.layers import boundaries, branches, mesh_internals, transformer_internals
from mtf_model.layers.activations import exact_gelu
from mtf_model.layers.attention import adapt_attention
from mtf_model.layers.chunks import map_chunks
from mtf_model.layers.compiler_hints import Cuts
from mtf_model.layers.embedding import Embedding
from mtf_model.layers.hardware import Hardware
from mtf_model.layers.initialization import initializing
from mtf_model.layers.norms import further_norm, in_float32, sublayer_norm
from mtf_model.layers.options import Layers, bound_options
from mtf_model.layers.positions import position_table
from mtf_model.layers.recomputation import Recomputation, Region


def make_encoder(vocab_size: int, layout: Any = None, mesh_shape: Any = None) -> Any:
    """Returns the encoder that gin describes, alone. Its `call_simple` returns hidden states."""
    with gin.config_scope("encoder"):
        encoder = transformer.Unitransformer(
            transformer.make_layer_stack(),
            input_vocab_size=vocab_size,
            output_vocab_size=None,
            autoregressive=False,
            name="encoder",
            layout=layout,
            mesh_shape=mesh_shape,
        )
        return adapt(encoder)


def adapt(
    model: Any, cuts: Cuts | None = None, is_float16: bool = False, hardware: Hardware | None = None
) -> Any:
    """Changes a new `Bitransformer` or `Unitransformer` as gin's `Layers` say, and returns it.

    Args:
        model: The model.
        cuts: Marks where each layer begins, for a pipeline.
        is_float16: Whether activations are float16, in which Mesh TensorFlow's norms overflow.
        hardware: What the model will run on.
    """
    hardware = hardware or Hardware()
    if not hasattr(model, "encoder"):
        _Stack(model, cuts, is_float16, hardware)
        return model
    with gin.config_scope("encoder"):
        encoder = _Stack(model.encoder, cuts, is_float16, hardware)
    with gin.config_scope("decoder"):
        _Stack(model.decoder, cuts, is_float16, hardware)
    transformer_internals.make_shared_params_in(model, encoder.initializing)
    return model


class _Stack:
    """Changes one `Unitransformer` in place, under the current gin scope."""

    def __init__(self, stack: Any, cuts: Cuts | None, is_float16: bool, hardware: Hardware) -> None:
        self._stack, self._cuts, self._hardware = stack, cuts, hardware
        self._options = hardware.applied_to(bound_options())
        self._blocks = gin.get_bindings(transformer.make_layer_stack).get("num_layers", 6)
        self._region: Region | None = None
        self._grouped = self._losses_before = 0
        if self._options == Layers() and not cuts and not is_float16:
            return
        self._per_block = stack.layer_stack.num_layers // max(1, self._blocks)
        self._adapt_ends()
        self._adapt_layers()
        self._adapt_sublayers(is_float16)

    def initializing(self) -> Any:
        return initializing(self._options, self._blocks)

    def _adapt_ends(self) -> None:
        """Adapts the positions, the vocabulary, the embedding and the logits."""
        stack, options = self._stack, self._options
        if options.positions:
            longest = gin.get_bindings(transformer.Unitransformer)["max_length"]
            has_table = options.positions == "learned" or options.has_own_positions
            transformer_internals.set_positions(stack, has_table, longest)
            if options.has_own_positions:
                # A Bitransformer makes one table for stacks whose dimensions are equal.
                stack.max_length_dim = mtf.Dimension(f"{stack.name}_positions", longest)
        if options.embedding_norm:
            transformer_internals.wrap_layer_call(stack.layer_stack, self._after_a_norm)
        if not options.attend_to_start:
            self._check_hidden_start()
        for name in ("end_tokens", "suppressed_tokens", "forced_first_token"):
            ids = getattr(options, name)
            if ids and np.max(ids) >= (stack.output_vocab_size_unpadded or math.inf):
                raise UsageError(
                    f"Layers.{name}={ids} must be below the vocabulary's size, "
                    f"{stack.output_vocab_size_unpadded:,}. Give ids of this model's."
                )
        if options.mask_padded_vocabulary and stack.mesh_shape is not None:
            self._pad_vocabulary()
        is_tied = transformer_internals.take_logits_from_embedding(stack)
        transformer_internals.wrap_call(stack, functools.partial(self._call, is_tied))

    def _check_hidden_start(self) -> None:
        """Refuses a stack in which something other than plain self-attention joins positions."""
        stack = self._stack
        plain = (transformer_layers.SelfAttention.call, transformer_layers.DenseReluDense.call)
        others = [layer for layer in stack.layer_stack.layers if type(layer).call not in plain]
        if others or not stack.autoregressive:
            raise UsageError(
                "Layers.attend_to_start=False needs a language model of SelfAttention and "
                f"DenseReluDense layers, and the stack {stack.name!r} is not one. Leave it out."
            )

    def _pad_vocabulary(self) -> None:
        """Rounds the vocabulary up further, if the mesh does not divide it."""
        stack = self._stack
        ways = mtf.tensor_dim_to_mesh_dim_size(
            stack.layout, stack.mesh_shape, stack.input_vocab_dim
        )
        transformer_internals.round_up_vocabulary(stack, ways)

    def _call(self, is_tied: bool, call: Callable[..., Any], context: Any, *ids: Any) -> Any:
        """Runs one pass of the stack, with our embedding and our initializers."""
        stack, options = self._stack, self._options
        self._begin_layer(context, "embedding", "Embedding")
        if not options.attend_to_start:
            boundaries.hide_start(context, ids[0])
        with self.initializing():
            words = context.shared_params.get("embedding") or transformer.get_vocab_embedding_cls()(
                context.mesh,
                stack.input_vocab_dim,
                stack.model_dim,
                context.variable_dtype,
                name="embedding",
                ensemble_dim=stack.ensemble_dim,
            )
            embedding = Embedding(words, options, is_tied, *ids[1:])
            context.shared_params = {**context.shared_params, "embedding": embedding}
            is_late = options.positions == "learned" and not options.attend_to_start
            if options.has_own_positions or is_late:
                table = position_table(stack, context, options.positions, options.position_offset)
                if is_late:  # The token after the hidden start takes the table's first row.
                    table = mtf.shift(table, 1, stack.max_length_dim, wrap=False)
                context.shared_params["positional_embedding"] = table
            result = call(context, *ids)
        if context.losses:
            context.losses[:] = map(mtf.to_float, context.losses)
        if context.mode == "incremental":
            result = boundaries.as_decoded(options, result, context.position)
            result = boundaries.without_suppressed(options, result, context)
        if context.new_states is not None and options.end_tokens:
            return boundaries.ending_after(options.end_tokens, result, context)
        return result

    def _after_a_norm(self, call: Callable[..., Any], context: Any, x: Any) -> Any:
        return call(context, further_norm("embedding_norm", self._options, x, None, context))

    def _adapt_layers(self) -> None:
        options, layers = self._options, self._stack.layer_stack.layers
        dense = [layer for layer in layers if isinstance(layer, transformer_layers.DenseReluDense)]
        for place, layer in enumerate(layers):
            if isinstance(layer, transformer_layers.SelfAttention):
                adapt_attention(layer, options, place // self._per_block, self._hardware)
        if options.sliding_window:
            found = [each for each in layers if isinstance(each, transformer_layers.SelfAttention)]
            self._need("sliding_window", found, "attention")
        if (last := max(options.sliding_window_blocks, default=0)) and last >= self._blocks:
            self._need("sliding_window_blocks", [], f"a block {last}, counted from 0")
        if options.exact_gelu:
            found = [each for each in dense if "gelu" in np.atleast_1d(each.activation).tolist()]
            self._need("exact_gelu", found, "a DenseReluDense layer with the activation 'gelu'")
            for layer in found:
                names = np.atleast_1d(layer.activation).tolist()
                layer.activation = [exact_gelu if name == "gelu" else name for name in names]
        if options.chunked_feed_forward:
            self._need("chunked_feed_forward", dense, "a DenseReluDense layer")
            in_chunks = functools.partial(_in_chunks, options.feed_forward_chunk)
            for layer in dense:
                transformer_internals.wrap_layer_call(layer, in_chunks)

    def _adapt_sublayers(self, is_float16: bool) -> None:
        options, layer_stack = self._options, self._stack.layer_stack
        per_layer, final = transformer_internals.own_sublayers(layer_stack)
        norms = [sublayer for sublayer in per_layer + final if _name_of(sublayer).endswith("_norm")]
        replacements: dict[Any, Any] = {}
        if options.norm:
            self._need("norm", norms, "a norm among its sublayers")
            replacements = dict.fromkeys(norms, functools.partial(sublayer_norm, options))
        elif is_float16:
            replacements = {norm: functools.partial(in_float32, norm) for norm in norms}
        for sublayers in (per_layer, final):
            sublayers[:] = [replacements.get(sublayer, sublayer) for sublayer in sublayers]
        if options.branch_norm:
            calls = [n for n, s in enumerate(per_layer) if _name_of(s) == "sublayer_call_layer"]
            self._need("branch_norm", calls, "sublayer_call_layer")
            per_layer.insert(calls[0] + 1, functools.partial(further_norm, "branch_norm", options))
        if options.drop_path or options.layer_scale:
            joins = [n for n, s in enumerate(per_layer) if _name_of(s) == "sublayer_residual"]
            self._need(
                "drop_path" if options.drop_path else "layer_scale", joins, "sublayer_residual"
            )
            per_layer.insert(joins[0], self._finish_branch)
        if options.parallel_residual:
            self._need_whole_blocks("parallel_residual")
            per_layer.insert(0, lambda x, _, context: self._block_input(context))
        if options.layer_drop:
            self._need_whole_blocks("layer_drop")
            per_layer.append(self._drop_block)
        if options.recomputes or self._cuts:
            if not transformer_internals.runs_layers_in_turn(layer_stack):
                raise UsageError(
                    "Layers.recompute and pipeline_stages need a plain LayerStack, without its own "
                    "recompute_grads. Leave that out: Layers.recompute='full' does its work."
                )
            per_layer[:] = [self._enter, *per_layer, self._leave]
        if self._stack.output_vocab_dim:
            final.insert(0, self._begin_logits)

    def _need(self, option: str, found: list[Any], what: str) -> None:
        if not found:
            raise UsageError(
                f"Layers.{option}={getattr(self._options, option)!r} needs {what}, and the stack "
                f"{self._stack.name!r} has none. Leave it out, or scope it to the other stack."
            )

    def _need_whole_blocks(self, option: str) -> None:
        """Mesh TensorFlow's `recompute_grads` passes no gradient from a layer to an earlier one."""
        is_plain = transformer_internals.runs_layers_in_turn(self._stack.layer_stack)
        self._need(option, [True] * is_plain, "a plain LayerStack without recompute_grads")

    def _block_input(self, context: Any) -> Any:
        # `layer_outputs` ends with the current layer's input.
        return context.layer_outputs[-1 - context.layer_index % self._per_block]

    def _drop_block(self, x: Any, _: Any, context: Any) -> Any:
        """The sublayer that applies LayerDrop, at the end of a block."""
        if (context.layer_index + 1) % self._per_block:
            return x
        return branches.layer_drop(x, self._block_input(context), context, self._options.layer_drop)

    def _finish_branch(self, x: Any, _: Any, context: Any) -> Any:
        """The sublayer that applies LayerScale and drop path, just before the residual add."""
        options = self._options
        if options.layer_scale:
            x = branches.layer_scale(x, context, options.layer_scale)
        depth = context.layer_index // self._per_block / max(1, self._blocks - 1)
        return branches.drop_path(x, context, options.drop_path * depth)

    def _begin_layer(self, context: Any, name: str, kind: str) -> None:
        if self._cuts:
            self._cuts.begin_layer(context.mesh, f"{self._stack.name}/{name}", kind)

    def _begin_logits(self, x: Any, _: Any, context: Any) -> Any:
        self._begin_layer(context, "logits", "Logits")
        return x

    def _enter(self, x: Any, _: Any, context: Any) -> Any:
        """The first sublayer of each layer. It marks a block's start, and opens a region."""
        options, stack = self._options, self._stack
        block, place = divmod(context.layer_index, self._per_block)
        if place == 0:
            role = {"encoder": "Encoder", "decoder": "Decoder"}.get(stack.name, "")
            self._begin_layer(context, f"block_{block:03}", f"Transformer{role}Block")
        # An objective may train without dropout, which is the mode "eval".
        if options.recomputes and context.mode in ("train", "eval") and self._region is None:
            how = Recomputation.of(
                options, mesh_internals.rule_pairs(mtf.convert_to_layout_rules(stack.layout or ""))
            )
            self._region, self._grouped = Region([x], how), 0
            self._losses_before = len(context.losses or ())
        return x

    def _leave(self, x: Any, _: Any, context: Any) -> Any:
        """The last sublayer of each layer. It closes the region at the end of a group or stage."""
        blocks, place = divmod(context.layer_index + 1, self._per_block)
        if place or self._region is None:
            return x
        self._grouped += 1
        is_cut = blocks == self._blocks or (self._cuts and self._cuts.is_last_of_its_stage)
        if self._grouped == self._options.recompute_group or is_cut:
            losses = context.losses or []
            x, *losses[self._losses_before :] = self._region.close(
                [x, *losses[self._losses_before :]]
            )
            self._region = None
        return x


def _name_of(sublayer: Any) -> str:
    return str(getattr(sublayer, "__name__", ""))


def _in_chunks(size: int, call: Callable[..., Any], context: Any, x: Any) -> Any:
    if context.mode == "incremental":
        return call(context, x)

    def on_a_chunk(chunk: Any) -> Any:
        shorter = copy.copy(context)
        shorter.length_dim = chunk.shape.get_dim_by_name(context.length_dim.name)
        return call(shorter, chunk)

    return map_chunks(on_a_chunk, x, context.length_dim, size)

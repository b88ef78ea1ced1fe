"""The fused attention kernels on a CPU: Pallas's in its interpreter, and a stand-in for cuDNN's."""

import jax
import jax.numpy as jnp
import pytest
import toy
from jax.experimental.pallas import tpu as pallas_tpu
from toy import assert_same_training, long

from mtf_model.backends.xla import kernel_check
from mtf_model.backends.xla.lowering import kernel_internals
from mtf_model.io.messages import say_once
from mtf_model.layers.hardware import CUDNN, PALLAS, AttentionShape

DROPOUT = ["dropout_rate = 0.1"]
# Pallas takes these inputs as three blocks of 128. cuDNN pads the odd length of the targets.
LONG = {"sequence_length": {"inputs": 300, "targets": 9}, "batch_size": 2}


def like_cudnn(q, k, v, bias, is_causal):
    """Computes what JAX documents for cuDNN's kernel, which refuses odd lengths with a bias."""
    assert bias is None or (q.shape[2] % 2, k.shape[2] % 2, bias.dtype) == (0, 0, q.dtype)
    y, log_sum = jax.nn.dot_product_attention(
        *(jnp.swapaxes(x, 1, 2) for x in (q, k, v)),
        bias,
        scale=1.0,
        is_causal=is_causal,
        implementation="xla",
        return_residual=True,
    )
    return jnp.swapaxes(y, 1, 2), jnp.swapaxes(log_sum, 1, 2)


def like_cudnns_gradient(dy, y, log_sum, q, k, v, bias, is_causal, learns):
    gradients = jax.vjp(lambda *x: like_cudnn(*x, is_causal)[0], q, k, v, bias)[1](dy)
    return gradients[: 3 + learns]


@pytest.fixture
def use_kernel(monkeypatch):
    """Has the CPU take a kernel for every shape. Returns a list that counts its backward passes."""
    calls = []

    def use(kernel, error=1.0):
        name = {PALLAS: "pallas_backward", CUDNN: "cudnn_backward"}[kernel]
        backward = kernel_internals.pallas_backward if kernel == PALLAS else like_cudnns_gradient

        def counted(*arguments):
            calls.append(kernel)
            dq, *others = backward(*arguments)
            return [dq * error, *others]

        monkeypatch.setattr(AttentionShape, "fused_kernel", lambda *_: kernel)
        monkeypatch.setattr(kernel_internals, "cudnn_forward", like_cudnn)
        monkeypatch.setattr(kernel_internals, name, counted)
        return calls

    kernel_check._works.cache_clear()
    with pallas_tpu.force_tpu_interpret_mode(True):
        yield use


def flash(block, **others):
    """Each test has its own size of block, so that none is given another's run or program."""
    return {"attention": "flash", "attention_block": block, **others}


@pytest.mark.parametrize(
    ("kernel", "model_type", "options", "layers", "mesh"),
    [
        long(PALLAS, "bitransformer", LONG, flash(41), None),
        (CUDNN, "bitransformer", LONG, flash(42), None),
        long(PALLAS, "delimited_lm", {}, flash(3), "batch:2,sequence:2,model:2"),
        long(CUDNN, "delimited_lm", {}, flash(4), "batch:2,sequence:2,model:2"),
        (PALLAS, "lm", {}, flash(5, positions="rotary", sliding_window=3), None),
        long(CUDNN, "lm", {}, flash(6, positions="rotary"), "model:2"),
    ],
)
def test_a_kernel_trains_as_dense_attention_does(
    kernel, model_type, options, layers, mesh, five_steps, use_kernel, notices
):
    others = {name: value for name, value in layers.items() if not name.startswith("attention")}
    dense = five_steps(model_type, DROPOUT, **options, **({"layers": others} if others else {}))
    calls = use_kernel(kernel)
    fused = five_steps(model_type, DROPOUT, **options, layers=layers, mesh_shape=mesh)
    assert len(calls) > kernel_check._works.cache_info().currsize > 0
    assert not [line for line in notices if "does not work" in line]
    assert_same_training(fused, dense)


def test_a_kernel_that_differs_gives_way_with_a_warning(five_steps, use_kernel, notices):
    dense = five_steps("lm", DROPOUT)
    use_kernel(CUDNN, error=1.1)
    assert_same_training(five_steps("lm", DROPOUT, layers=flash(7)), dense)
    (warning,) = (line for line in notices if "cuDNN's fused attention does not work" in line)
    assert "its queries' gradient differs from the plain one's by 10%" in warning


@pytest.mark.long
def test_a_kernel_that_cannot_run_gives_way_with_a_warning(five_steps, monkeypatch, notices):
    dense = five_steps("lm", DROPOUT)
    monkeypatch.setattr(AttentionShape, "fused_kernel", lambda *_: CUDNN)
    assert_same_training(five_steps("lm", DROPOUT, layers=flash(8)), dense)
    assert any("does not work on this cpu" in line and "it raised" in line for line in notices)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("topology", "length", "options", "said"),
    [
        ("v5e-1", 64, {}, "dense for short sequences"),
        ("v5e-1", 512, {}, "Pallas's fused kernel from 128 tokens"),
        ("v5e-1", 512, {"precision": "float32"}, "dense for short sequences"),
        # T5's bias would have to be a whole matrix.
        ("v5e-1", 4096, {}, "flash attention in XLA's own operations for long sequences"),
        ("v5e-1", 4096, {"positions": "rotary"}, "Pallas's fused kernel from 128 tokens"),
        ("v5e-1", 4096, {"attention_cap": 50}, "dense in a SelfAttention that needs all of its"),
        (None, 512, {}, "dense for short sequences"),
        (None, 2048, {}, "flash attention in XLA's own operations for long sequences"),
    ],
)
def test_auto_chooses_by_device_and_shape_and_says_so(
    topology, length, options, said, data, notices
):
    settings = {"tpu_topology": topology, "model_parallelism": 1, "sequence_length": length}
    settings.update({n: value for n, value in options.items() if n == "precision"})
    layers = {"attention": "auto", **{n: v for n, v in options.items() if n != "precision"}}
    say_once.cache_clear()
    toy.model("unused", data, model_type="lm", layers=layers, **settings).plan()
    (line,) = (line for line in notices if line.startswith("Attention is"))
    assert said in line

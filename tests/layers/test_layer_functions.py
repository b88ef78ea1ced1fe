"""The functions of `mtf_model.layers`, in plain Mesh TensorFlow graphs."""

import gin
import jax
import jax.numpy as jnp
import mesh_tensorflow as mtf
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer

from mtf_model import layers

SHAPE = mtf.convert_to_shape("batch:4,height:3,width:5")
X, SCALE, BIAS, DY = (
    np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    for seed, shape in enumerate([(4, 3, 5), (3, 5), (3, 5), (4, 3, 5)])
)


def run(build, devices=1):
    """Returns the values of the tensors that `build(mesh)` does, with the batch split."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        tensors = build(mesh)
        placed = mtf.placement_mesh_impl.PlacementMeshImpl(
            [("all", devices)], "batch:all", [""] * devices
        )
        lowering = mtf.Lowering(mesh.graph, {mesh: placed})
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())
        return session.run([lowering.export_to_tf_tensor(x) for x in tensors])


def imported(mesh, *arrays):
    return [mtf.import_tf_tensor(mesh, tf.constant(x), SHAPE.dims[-x.ndim :]) for x in arrays]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("norm", "epsilon"),
    [
        (layers.layer_norm, 1e-5),
        (layers.fused_layer_norm, 1e-6),
        (layers.mixed_fused_layer_norm, 1e-6),
    ],
)
def test_layer_norms_over_two_dimensions(norm, epsilon, devices):
    small = X * np.float32(0.003)  # So that epsilon matters.

    def build(mesh):
        x, scale, bias, dy = imported(mesh, small, SCALE, BIAS, DY)
        y = norm(x, SHAPE.dims[1:], scale, bias)
        return [y, *mtf.gradients([y], [x, scale, bias], [dy])]

    def formula(x, scale, bias):
        mean, variance = x.mean((1, 2), keepdims=True), x.var((1, 2), keepdims=True)
        return (x - mean) / jnp.sqrt(variance + epsilon) * scale + bias

    y, backward = jax.vjp(formula, small, SCALE, BIAS)
    for actual, expected in zip(run(build, devices), [y, *backward(DY)], strict=True):
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max())


def test_the_fused_norm_has_float32_statistics_and_keeps_little():
    far = (X * 4 + 300).astype(jnp.bfloat16)  # In bfloat16, a mean here is off by up to 1.

    def build(mesh):
        x, scale, bias = imported(mesh, far, SCALE, BIAS)
        dims, forward = SHAPE.dims[1:], len(mesh.graph.operations)
        y = layers.fused_layer_norm(x, dims)
        made = {
            t
            for op in mesh.graph.operations[forward:]
            for t in op.outputs
            if "batch" in t.shape.dimension_names
        }
        assert {t.operation for t in made} == {y.operation}
        _, backward = mesh.graph.capture_operations(lambda: mtf.gradients([y], [x]))
        read = {t for op in backward for t in op.inputs} & made
        assert [(t.size, t.dtype) for t in read] == [(4, tf.float32)] * 2
        return [y, layers.mixed_fused_layer_norm(x, dims, scale, bias)]

    plain, mixed = run(build)
    wide = far.astype(float)
    expected = (wide - wide.mean((1, 2), keepdims=True)) / wide.std((1, 2), keepdims=True)
    assert (plain.dtype, mixed.dtype) == (jnp.bfloat16, np.float32)
    np.testing.assert_allclose(plain.astype(float), expected, 0, 0.01)
    np.testing.assert_allclose(mixed, expected * SCALE + BIAS, 0, 1e-4)


def test_the_epsilons_of_rms_norm_and_scale_norm():
    tiny = np.stack([X[0] * 1e-4, X[1] * 1e-9, X[2] * 0, X[3]]).astype(np.float32)

    def build(mesh):
        (x,), two = imported(mesh, tiny), mtf.constant(mesh, 2.0)
        ys = [norm(x, SHAPE.dims[-1], two) for norm in (layers.rms_norm, layers.scale_norm)]
        return [*ys, *mtf.gradients(ys, [x])]

    rms, scaled, gradient = run(build)
    np.testing.assert_allclose(
        rms, 2 * tiny / np.sqrt((tiny**2).mean(-1, keepdims=True) + 1e-8), 1e-5
    )
    np.testing.assert_allclose(
        scaled, 2 * tiny / np.maximum(np.linalg.norm(tiny, axis=-1, keepdims=True), 1e-8), 1e-5
    )
    assert np.isfinite(gradient).all()


def test_recompute_and_map_chunks_nest_around_any_function():
    def build(mesh):
        x, weight, dy = imported(mesh, X, SCALE[0], DY)

        def inner(x):
            return layers.map_chunks(lambda chunk: mtf.tanh(chunk * weight), x, SHAPE.dims[1], 2)

        y = layers.recompute(lambda x: layers.recompute(inner, [mtf.square(x)]) * x, [x])
        return [y, *mtf.gradients([y], [x, weight], [dy])]

    y, backward = jax.vjp(lambda x, weight: jnp.tanh(x**2 * weight) * x, X, SCALE[0])
    for actual, expected in zip(run(build, 2), [y, *backward(DY)], strict=True):
        np.testing.assert_allclose(actual, expected, 0, 1e-5)


def test_drop_path_keeps_or_drops_each_example_at_its_blocks_rate():
    class Ones(transformer.TransformerLayer):
        def call(self, context, x):
            return mtf.ones_like(x)

    gin.parse_config(
        [
            "Unitransformer.max_length = 8",
            "Unitransformer.d_model = 2",
            "make_layer_stack.num_layers = 3",
            "LayerStack.sublayers_initial = []",
            "LayerStack.sublayers_per_layer = [@sublayer_call_layer, @sublayer_residual]",
            "LayerStack.sublayers_final = []",
            "Layers.drop_path = 0.5",
        ]
    )
    gin.bind_parameter("make_layer_stack.layers", [Ones])

    def states(mesh):
        found = []
        ids = mtf.import_tf_tensor(
            mesh, tf.tile([[1, 1, 1, 2, 2]], [4000, 1]), "batch:4000,length:5"
        )
        layers.make_encoder(8).call_simple(ids, None, False, sequence_id=ids, layer_outputs=found)
        return found

    added = np.diff(run(states), axis=0)
    for branch, rate in zip(added[..., 0], (0, 0.25, 0.5), strict=True):
        is_kept = branch > 0.5
        np.testing.assert_allclose(branch, is_kept / (1 - rate), 0, 1e-5)
        assert (is_kept[:, :3] == is_kept[:, :1]).all()
        assert (is_kept[:, 3] == is_kept[:, 4]).all()
        # A row's two examples are dropped apart from each other.
        assert (is_kept[:, 0] & is_kept[:, 3]).mean() == pytest.approx((1 - rate) ** 2, abs=0.03)

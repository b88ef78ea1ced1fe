"""Each rule of the xla runtime gives what Mesh TensorFlow's own lowering gives.

A case builds a small graph from shapes and dimension orders that a seeded generator draws. Several
draws of it, with their gradients, are lowered both ways and compared.
"""

import dataclasses
import random

import jax
import mesh_tensorflow as mtf
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mtf_model import UsageError, layers
from mtf_model.backends import jax_internals
from mtf_model.backends.xla import compiling
from mtf_model.backends.xla.lowering import programs, rules, tf_pieces
from mtf_model.backends.xla.placement import Placement
from mtf_model.config.bindings import Bindings
from mtf_model.config.settings import Settings
from mtf_model.layers import compiler_hints, examples
from mtf_model.models import randomness
from mtf_model.models.decoding import sampling
from mtf_model.models.program import Built, FeatureSpec, trace
from mtf_model.models.weights import in_memory
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.precision import Precision

STEP, SEED = 7, 3
CASES = {}


def case(draws=4, dtypes=("float32",), through_tensorflow=False):
    def register(build):
        for dtype in dtypes:
            CASES[f"{build.__name__}-{dtype}"] = (build, draws, dtype, through_tensorflow)
        return build

    return register


class Draw:
    """Makes the dimensions and tensors of one example."""

    def __init__(self, mesh, seed, dtype):
        self.mesh, self.random, self.dtype = mesh, random.Random(seed), tf.as_dtype(dtype)
        self.numbers, self.floats = np.random.default_rng(seed), []
        self.dims = [self.dim(name, 1, 4) for name in "abcde"]

    def dim(self, name, least, most):
        return mtf.Dimension(name, self.random.randint(least, most))

    def some(self, dims=None, least=0):
        dims = list(self.dims if dims is None else dims)
        return self.random.sample(dims, self.random.randint(least, min(4, len(dims))))

    def mixed(self, dims):
        return self.random.sample(list(dims), len(dims))

    def tensor(self, dims=None, low=-2, high=2):
        dims = self.some(least=1) if dims is None else dims
        values = self.numbers.uniform(low, high, [dim.size for dim in dims])
        self.floats.append(self.imported(values, dims, self.dtype))
        return self.floats[-1]

    def integers(self, dims, low, high):
        values = self.numbers.integers(low, high, [dim.size for dim in dims])
        return self.imported(values, dims, tf.int32)

    def imported(self, values, dims, dtype):
        x = mtf.import_tf_tensor(self.mesh, tf.constant(values, dtype), mtf.Shape(dims))
        return compiler_hints.Barrier([x]).outputs[
            0
        ]  # Or XLA would work it all out as it compiles.

    def with_gradients(self, *results):
        arriving = [
            self.imported(self.numbers.normal(size=y.shape.to_integer_list), y.shape, y.dtype)
            for y in results
        ]
        return [*results, *filter(None, mtf.gradients(list(results), self.floats, arriving))]


@case(draws=2)
def unary(d):
    x, positive = d.tensor(), d.tensor(low=0.5)
    names = "sin cos square exp sigmoid tanh negative elu selu softplus relu identity abs gelu"
    results = [getattr(mtf, name)(x) for name in names.split()]
    results += [mtf.leaky_relu(x, 0.3), mtf.stop_gradient(x) * x]
    results += [getattr(mtf, name)(positive) for name in ("sqrt", "rsqrt", "log", "reciprocal")]
    ids = d.integers(d.some(), -2, 3)
    others = [mtf.sign(ids), mtf.layers.weights_nonzero(ids), mtf.logical_not(mtf.less(x, 0))]
    casts = [mtf.cast(x, dtype) for dtype in (tf.int32, tf.bool, tf.bfloat16, tf.float16)]
    return [*d.with_gradients(*results), *others, *casts, mtf.to_float(ids)]


@case(dtypes=("float32", "bfloat16"))
def binary(d):
    x, y = d.tensor(d.some()), d.tensor(d.some(), low=0.5)
    shape = d.mixed(dict.fromkeys(x.shape.dims + y.shape.dims))
    results = [f(x, y, output_shape=shape) for f in (mtf.add, mtf.sub, mtf.multiply, mtf.divide)]
    return d.with_gradients(*results, x * 0.3, 2 + x, x * np.float32(3))


@case()
def comparisons_and_integers(d):
    i, j = d.integers(d.some(), -9, 9), d.integers(d.some(), 1, 4)
    names = "less greater less_equal greater_equal equal not_equal minimum maximum floordiv mod"
    x, y = d.tensor(), d.tensor(low=0.5)
    results = [getattr(mtf, name)(a, b) for name in names.split() for a, b in ((i, j), (x, y))]
    logical = [f(mtf.less(i, 0), mtf.less(j, 2)) for f in (mtf.logical_and, mtf.logical_or)]
    return [*results, *logical, i * 3 + 1, i // -2, 7 % j, *d.with_gradients(mtf.maximum(x, 0.1))]


@case(draws=6, dtypes=("float32", "bfloat16"))
def reductions_and_broadcasts(d):
    x = d.tensor()
    kept = d.some(x.shape)
    results = [f(x, output_shape=kept) for f in (mtf.reduce_sum, mtf.reduce_max, mtf.reduce_min)]
    return d.with_gradients(*results, mtf.broadcast(x, d.mixed(d.dims)))


@case(draws=24, dtypes=("float32", "bfloat16", "float16"))
def einsum(d):
    inputs = [d.tensor(d.some(), -1, 1) for _ in range(d.random.choice([1, 2, 2, 2, 2, 3]))]
    return d.with_gradients(mtf.einsum(inputs, output_shape=d.some()))


@case(draws=6)
def einsum_of_integers(d):
    return [mtf.einsum([d.integers(d.some(), -9, 9) for _ in "xy"], output_shape=d.some())]


@case(dtypes=("float32", "bfloat16"))
def lookups(d):
    rows, (*for_ids, last) = d.dim("vocab", 256, 300), d.some(least=2)
    table = d.tensor([rows, last])
    ids = d.integers(for_ids, -100, 400)  # An id outside the table gives zeros.
    one_hot = mtf.one_hot(ids % 5, d.dim("hot", 2, 6), 0.9, -0.1, d.dtype)
    return [*d.with_gradients(mtf.gather(table, ids, rows)), one_hot]


@case(draws=6)
def shapes(d):
    x = d.tensor()
    dim, axis = d.random.choice(x.shape.dims), d.random.randint(0, x.shape.ndims)
    begin, offset = d.random.randrange(dim.size), d.random.randint(-5, 5)
    longer = mtf.concat([x, x * 2, x], dim.name)
    stacked = mtf.stack([x, x + 1], "new", axis)
    return d.with_gradients(
        *mtf.split(longer, longer.shape.get_dim_by_name(dim.name), [1, 3 * dim.size - 1]),
        *mtf.unstack(x, dim),
        stacked,
        mtf.slice(x, begin, dim.size - begin, dim.name),
        mtf.pad(x, [begin, 2], dim.name),
        mtf.shift(x, offset, dim, wrap=True),
        mtf.shift(x, offset, dim, wrap=False),
        mtf.reshape(x, [mtf.Dimension("flat", x.size)]),
        mtf.rename_dimension(x, dim.name, "other"),
    )


@case(dtypes=("float32", "bfloat16"))
def constants_and_ranges(d):
    dims = d.some(least=1)
    values = list(range(mtf.Shape(dims).size))
    constants = [mtf.constant(d.mesh, value, dims, d.dtype) for value in (1.5, values)]
    return [*constants, *(mtf.range(d.mesh, dims[0], dtype) for dtype in (d.dtype, tf.int32))]


@case()
def top_k(d):
    short, long = d.dim("among", 6, 20), mtf.Dimension("among", 128 * 48)
    results = []
    for among in (short, long):
        # Few values, so that there are ties.
        x = mtf.to_float(d.integers(d.mixed([*d.some()[:2], among]), 0, among.size // 3))
        for k in (1, 3, 6):
            results += mtf.top_k(x, among, mtf.Dimension("k", k))
    return results


@case(draws=3)
def convolutions_and_pools(d):
    results = []
    for rank, plain, transposed in (
        (2, mtf.Conv2dOperation, mtf.Conv2dTransposeOperation),
        (3, mtf.Conv3dOperation, mtf.Conv3dTransposeOperation),
    ):
        space = [mtf.Dimension(f"s{n}", 2 * d.random.randint(2, 3)) for n in range(rank)]
        window = [d.dim(f"w{n}", 1, 3) for n in range(rank)]
        inner, outer = d.dim("in", 1, 3), d.dim("out", 1, 3)
        x = d.tensor([*d.some(least=1)[:2], *space, inner])
        filters = d.tensor([*window, inner, outer])
        strides = [1, *(d.random.randint(1, 2) for _ in space), 1]
        y = plain(x, filters, strides, "SAME").outputs[0]
        results += [y, transposed(y, filters, strides, "SAME").outputs[0]]
        results += plain(x, filters, [1] * (rank + 2), "VALID").outputs
        for kind in ("MAX", "AVG"):
            results += mtf.PoolOperation(x, [2] * rank, [2] * rank, f"{kind}_{rank}D").outputs
    return d.with_gradients(*results)


@case(dtypes=("float32", "bfloat16", "float16"))
def random_numbers(d):
    shape = d.some()
    return [
        mtf.random_uniform(d.mesh, shape, dtype=d.dtype),
        mtf.random_uniform(d.mesh, shape, minval=-1, maxval=3, dtype=d.dtype),
        mtf.random_uniform(d.mesh, shape, minval=2, maxval=9, dtype=tf.int32),
        mtf.random_normal(d.mesh, shape, mean=1.0, stddev=2.0, dtype=d.dtype),
    ]


@case(draws=3)
def while_loops(d):
    x, count = d.tensor(), d.random.randint(0, 4)

    def body(n, y):
        noise = mtf.random_uniform(d.mesh, y.shape)
        return [n + 1, y * x + noise, mtf.reduce_sum(y)]

    def loop(**options):
        first = [mtf.constant(d.mesh, 0, dtype=tf.int32), x]
        return mtf.while_loop(
            lambda n, _: mtf.less(n, count), body, first, has_accumulators=True, **options
        )

    return [*loop(), *loop(maximum_iterations=2)]


@case(draws=2)
def chunks_and_recomputation(d):
    length, channels = d.dim("length", 3, 9), d.dim("channels", 2, 4)
    x, weight = d.tensor(d.mixed([d.dims[0], length, channels])), d.tensor([channels])

    def layer(y):
        return mtf.sin(y * weight) * y

    return d.with_gradients(
        layers.map_chunks(layer, x, length, d.random.randint(1, 4)),
        layers.recompute(layer, [x]),
        mtf.recompute_grad(layer, [x]),
    )


@case(draws=2)
def markers_and_messages(d):
    x, y = d.tensor(), d.tensor()
    compiler_hints.LayerStart(d.mesh, "first", "Kind")
    away = compiler_hints.ToDevice(compiler_hints.ToHost([x]).outputs).outputs[0]
    split = compiler_hints.Resplit(x, x.shape.dims[-1], "other").outputs[0]
    passed = [
        *compiler_hints.Barrier([x, y]).outputs,
        *compiler_hints.Marker([y]).outputs,
        mtf.depend(x, [y]),
    ]
    summary = mtf.scalar_summary("sum", mtf.reduce_sum(x)).outputs[0]

    length = d.random.choice(x.shape.dims)
    new, position = d.tensor(d.mixed(x.shape - length)), d.integers([], 0, length.size)
    here = mtf.one_hot(position, length)
    cache = compiler_hints.Written(x * (1.0 - here) + new * here, x, new, position).outputs[0]
    return [*d.with_gradients(away, split, *passed, summary, mtf.Print(x, [], "")), cache]


@case(draws=3)
def scattered(d):
    rows, along, count = d.dims[0], d.dim("cell", 3, 6), mtf.Dimension("count", 2)
    old = d.tensor([rows, *d.mixed([along, d.dims[1]])])
    # The second place of a row is sometimes past the end.
    places = d.integers([rows], 0, along.size) + mtf.range(d.mesh, count, tf.int32)
    new = d.tensor(d.mixed([rows, count, d.dims[1]]))
    return [compiler_hints.Scattered(old, new, mtf.transpose(places, [rows, count]), along).result]


@case(draws=3, dtypes=("float32", "bfloat16"))
def fused_norm_and_take(d):
    x = d.tensor(d.mixed([*d.dims[:2], d.dim("channels", 4, 8)]))
    over = [x.shape.get_dim_by_name("channels"), *d.some(d.dims[:1])]
    normal = layers.fused_layer_norm(x, over, d.tensor(d.mixed(over)), d.tensor(over[:1]))
    places = d.integers([d.dims[0], d.dims[2]], -1, 6)
    return d.with_gradients(normal, examples.take(x, places, d.dims[1], d.dims[:1]))


@case(draws=2)
def flash_attention(d):
    length, memory = d.dim("length", 5, 9), d.dim("memory_length", 5, 9)
    rows, channels = d.dims[:2], d.dim("channels", 2, 4)
    q, k, v = (d.tensor(d.mixed([*rows, n, channels])) for n in (length, memory, memory))
    slope = d.tensor(rows[:1])
    segments = (mtf.range(d.mesh, length, tf.int32) % 2, mtf.range(d.mesh, memory, tf.int32) % 2)
    visibility = layers.Visibility(segments, bias=lambda far: mtf.to_float(far) * slope * 0.1)
    block = d.random.randint(2, 4)
    return d.with_gradients(
        layers.flash_attention(q, k, v, length, memory, channels, visibility, block)
    )


@case(draws=2)
def samplers(d):
    batch = d.dim("batch", 8, 16)
    logits, draws = d.tensor([batch, d.dim("vocab", 8, 40)]), d.tensor([batch], 0, 1)
    features = {"temperature": d.tensor([batch], 0.5), "top_p": d.tensor([batch], 0.3, 1)}
    kinds = (sampling.GraphSampler(), sampling.GraphSampler(top_k=4, uses_top_p=True))
    return [sampler.choose(logits, draws, features) for sampler in kinds]


@case(draws=2, dtypes=("float32", "bfloat16"))
def variables(d):
    shape, name = d.some(), f"v{d.random.random()}"
    dtype = mtf.VariableDType(tf.float32, tf.float32, d.dtype)
    value = mtf.get_variable(d.mesh, name, shape, dtype, initializer=tf.constant_initializer(0.3))
    results = [mtf.read_variable(value.operation)]
    for assign in (mtf.assign, mtf.assign_add, mtf.assign_sub):
        other = mtf.get_variable(
            d.mesh, name + assign.__name__, shape, initializer=tf.constant_initializer(0.7)
        )
        assign(other, d.tensor(shape))
    return [*results, value * 2]


@case(draws=1)
def repeated_blocks(d):
    """Trains stacks whose blocks are nearly alike, in ways that a scan must not get wrong."""
    batch, channels = mtf.Dimension("batch", 2), mtf.Dimension("channels", 3)
    hidden, results = mtf.Dimension("hidden", 4), []

    def weight(name, dims):
        # Were these twice as large, rounding alone would move TensorFlow's own gradients by 2e-5.
        first = tf.constant_initializer(d.numbers.normal(0, 0.25, [dim.size for dim in dims]))
        return mtf.get_variable(d.mesh, name, dims, initializer=first)

    for oddity in ("none", "constant", "function", "skip", "first", "tied", "output", "frozen"):
        depth, known = d.random.randint(4, 7), len(d.mesh.graph.trainable_variables)
        odd, xs = d.random.randrange(1, depth), [d.tensor([batch, channels])]
        shared = weight(f"{oddity}/shared", [channels])
        for block in range(depth):
            here = oddity if block == odd else None
            name = f"{oddity}/{block - (here == 'tied')}"
            y = xs[-1] * (1 + block / 9 if oddity == "constant" else 0.9) * shared
            for part in "abc":
                up, down = (weight(name + part + way, [channels, hidden]) for way in ("up", "down"))
                h = mtf.einsum([y, up], [batch, hidden])
                h = mtf.sigmoid(h) if here == "function" else mtf.tanh(h)
                y = mtf.einsum([mtf.dropout(h, True, rate=0.2), down], [batch, channels]) + y
            skipped = {"skip": xs[max(0, block - 1)], "first": xs[min(1, block)]}
            xs.append(y * 0.5 + skipped.get(oddity, xs[-1]))
        loss = mtf.reduce_mean(mtf.square(xs[-1]))
        trained = d.mesh.graph.trainable_variables[known:]
        trained = [v for v in trained if not v.name.startswith(f"frozen/{odd}")]
        for variable, gradient in zip(
            trained, mtf.gradients([loss], [v.value for v in trained]), strict=True
        ):
            slot = weight(f"{variable.name}_slot", variable.shape)
            mtf.assign(slot, slot * 0.9 + gradient)
        results += [loss, xs[odd if oddity == "output" else -1]]
    return results


class Doubled(mtf.Operation):
    """An operation of a user's own."""

    def __init__(self, x):
        super().__init__([x], name="doubled")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype)]

    def lower(self, lowering):
        doubled = lowering.mesh_impl(self).slicewise(
            lambda x: x + x, lowering.tensors[self.inputs[0]]
        )
        lowering.set_tensor_lowering(self.outputs[0], doubled)


class NotReshaped(mtf.ReshapeOperation):
    lower = Doubled.lower


@case(draws=1, through_tensorflow=True)
def a_users_own_tensorflow(d):
    x, step = d.tensor(), tf.cast(tf.train.get_global_step(), tf.float32)
    schedule = tf.cond(step < 5, lambda: step, lambda: 1 / step)
    floats = [mtf.cwise(lambda y: tf.math.erf(y) * step, [x]), x * schedule]
    floats += [mtf.cwise(lambda y: tf.gather(y, [0] * y.shape[0]), [x])]  # A sparse gradient.
    pair = mtf.slicewise(lambda y: (tf.floor(y), y > 0), [x], [x.shape] * 2, [x.dtype, tf.bool], [])
    wide = mtf.cast(d.integers(d.some(), 1, 9), tf.int64) * 2**40 // (2**39 + 1)
    return [
        *d.with_gradients(*floats),
        *pair,
        *Doubled(x).outputs,
        *NotReshaped(x, x.shape).outputs,
        mtf.binary_op_with_broadcasting(tf.math.atan2, x, d.tensor()),
        mtf.import_tf_tensor(d.mesh, tf.range(3.0) * step, [mtf.Dimension("three", 3)]),
        mtf.to_int32(wide),
    ]


@dataclasses.dataclass(frozen=True)
class Case:
    """A program that has no features. It is its own network."""

    function: object
    draws: int
    dtype: str
    bindings, mesh, tokens_before_masked_padding = Bindings(), Mesh((), ()), None

    @property
    def network(self):
        return self

    @property
    def precision(self):
        return Precision(weights="float32", activations=self.dtype)

    def outputs(self, mesh):
        results = [self.function(Draw(mesh, seed, self.dtype)) for seed in range(self.draws)]
        return {f"{i}.{j} {y.shape}": y for i, ys in enumerate(results) for j, y in enumerate(ys)}

    def build(self, features):
        return Built(self.outputs(features["unused"].mesh))


def in_tensorflow(program):
    with tf.Graph().as_default(), tf.variable_scope("", use_resource=True):
        step = tf.constant(STEP, tf.int64)
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, step)
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        outputs = program.outputs(mesh)
        randomness.key_all(mesh.graph, step, SEED)
        device = mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])
        lowering = mtf.Lowering(mesh.graph, {mesh: device}, autostack=False)
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes longest.
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            values = session.run({n: lowering.export_to_tf_tensor(y) for n, y in outputs.items()})
            session.run(list(lowering.operations.values()))
            return {
                **values,
                **session.run({v.name: v.get_master() for v in mesh.graph.all_variables}),
            }


def trace_of(program):
    return trace(program, {"unused": FeatureSpec(())})


def in_jax(program, platform):
    """Runs on the CPU what is lowered for a platform. Each has its own form of some rules."""
    built, mesh = trace_of(program), program.mesh
    placement = Placement(mesh, jax_internals.inline_cpu(), False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "without_devices", lambda: Placement(mesh, platform, False))
        patch.setattr(programs, "_EXPORT_PLATFORMS", {platform: "cpu"})
        compiled, stacks = compiling.compile_training(built, placement, Settings())
    assert any(len(names) > 1 for names in stacks.members.values()) == (
        program.function is repeated_blocks
    )
    first = {
        name: np.broadcast_to(variable.initializer.value, variable.shape).astype(np.float32)
        for name, variable in built.variables.items()
    }
    shardings = compiled.input_shardings[0][0]
    buffers = stacks.load(in_memory("", first), shardings)
    inputs = compiling.placed_inputs(compiled, {"unused": np.zeros((), np.int32)}, STEP, SEED)
    buffers, outputs = jax.tree.map(np.asarray, compiled(buffers, *inputs))
    for buffer, names in stacks.members.items():
        outputs.update(zip(names, buffers[buffer] if names[1:] else [buffers[buffer]], strict=True))
    return outputs


# Sums are taken in another order, and XLA rounds a narrow result once where TensorFlow may round
# each step of it. The tolerances are relative to a result's largest value.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-5, "float16": 2**-8}
BY_PLATFORM = ("einsum-float32", "einsum-bfloat16", "lookups-float32", "top_k-float32")


@pytest.mark.parametrize(
    ("name", "platform"), [*((n, "cpu") for n in CASES), *((n, "tpu") for n in BY_PLATFORM)]
)
def test_a_rule_gives_what_mesh_tensorflow_gives(name, platform, monkeypatch):
    build, draws, dtype, through_tensorflow = CASES[name]
    monkeypatch.setenv("MTF_MODEL_CACHE", "off")
    if not through_tensorflow:
        monkeypatch.delattr(tf_pieces, "_add_piece")
    program = Case(build, draws, dtype)
    actual, expected = in_jax(program, platform), in_tensorflow(program)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype), key
        ours, theirs = actual[key].astype(np.float64), value.astype(np.float64)
        allowed = (
            0 if value.dtype.kind in "bi" else TOLERANCES[dtype] * np.abs(theirs).max(initial=1)
        )
        np.testing.assert_allclose(ours, theirs, 0, allowed, equal_nan=False, err_msg=key)


@pytest.mark.quick
def test_every_operation_of_mesh_tensorflow_has_a_rule_and_every_rule_a_case():
    kinds = {
        k for k in vars(mtf.ops).values() if isinstance(k, type) and issubclass(k, mtf.Operation)
    }
    without_rule = {kind for kind in kinds if not issubclass(kind, tuple(rules.RULES))}
    # The second takes the slices of a mesh that TensorFlow has lowered already.
    assert without_rule == {mtf.Operation, mtf.ImportLaidOutTensorOperation}

    built = (trace_of(Case(build, 1, dtype)) for build, _, dtype, _ in CASES.values())
    used = {type(operation) for each in built for operation in each.graph.operations}
    assert {next((b for b in kind.__mro__ if b in rules.RULES), None) for kind in used} >= {
        *rules.RULES
    }


def test_a_users_function_may_hold_an_eager_tensor():
    three = tf.constant(3.0)

    def tripled(d):
        x = d.tensor()
        return [x, x * three, mtf.cwise(lambda y: tf.multiply(y, three), [x])]

    x, *results = in_jax(Case(tripled, 1, "float32"), "cpu").values()
    np.testing.assert_array_equal(results, [x * 3] * 2)


def assigning_in_a_loop(d):
    count = mtf.get_variable(d.mesh, "count", [], initializer=tf.zeros_initializer())

    def body(x):
        mtf.assign(count, x)
        return [x + 1]

    return mtf.while_loop(lambda x: mtf.less(x, 3), body, [d.tensor([])])


def beyond_xla(d):
    return [mtf.cwise(lambda x: tf.strings.to_number(tf.as_string(x)), [d.tensor()], name="mine")]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (assigning_in_a_loop, "count is assigned inside a loop"),
        (beyond_xla, "code of mine.*AsString"),
    ],
)
def test_what_cannot_be_lowered_is_named(build, message):
    with pytest.raises(UsageError, match=f"{message}.*runtime='estimator'"):
        in_jax(Case(build, 1, "float32"), "cpu")

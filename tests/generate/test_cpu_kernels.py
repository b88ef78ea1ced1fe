"""Our CPU kernels against NumPy's formulas, with each instruction set."""

import functools
import gc
import os
import subprocess
import sys
import threading
from unittest import mock

import jax
import mesh_tensorflow as mtf
import numpy as np
import pytest
import scipy.special
from llvmlite import binding
from test_fast_decoding import untrained_on_ids

from mtf_model import MtfModel
from mtf_model.backends.xla import cache
from mtf_model.backends.xla.kernels import calls, library
from mtf_model.backends.xla.lowering import live_attention
from mtf_model.backends.xla.lowering.nodes import Call, Type
from mtf_model.backends.xla.weight_forms import Form

# The features that each way of compiling needs. With none, the kernels use plain LLVM operations.
INSTRUCTION_SETS = ["avx512bw,avx512vnni", "avx512bw", "avx2,fma,avxvnni", "avx2,fma", ""]
GROUPED = [
    "utils.run.model_type = 'lm'",
    "Unitransformer.shared_embedding_and_softmax_weights = False",
    "d_kv = 16",
    "d_model = 64",
    "d_ff = 1024",
    "SelfAttention.num_memory_heads = 2",
    "Layers.positions = 'rotary'",
    "Layers.sliding_window = 5",
]


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request, monkeypatch):
    wanted = request.param.split(",") if request.param else []
    if not all(map(binding.get_host_cpu_features().get, wanted)):
        pytest.skip(f"This processor lacks some of {wanted}.")
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", ",".join(f"+{each}" for each in wanted))
    return library.library()


def rounded(rows, is_a_weight=False):
    largest, features = np.abs(rows).max(axis=1), os.environ["NUMBA_CPU_FEATURES"]
    if is_a_weight and "avx" in features and "vnni" not in features:
        largest = np.maximum(largest, np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(axis=1))
    scales = largest[:, None] / np.float32(127)
    return np.rint(rows / scales).astype(float) * scales


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_product_is_its_formula_whatever_the_other_rows(dtype, kernels):
    random = np.random.default_rng(0)
    # These end inside a word, a panel, a slab and a block.
    for count, inputs, outputs in [(1, 3, 1), (9, 64, 128), (14, 2051, 70), (283, 530, 200)]:
        matrix = random.normal(size=(outputs, inputs)).astype(np.float32)
        # No value lies near a tie in rounding, and each row has a scale of its own.
        rows = random.integers(-126, 127, (count, inputs)) + random.uniform(-0.4, 0.4, inputs)
        rows[:, 0] = -127
        rows = (rows * random.lognormal(0, 3, (count, 1))).astype(np.float32)
        panels = Form("weight", dtype, True, panel=kernels.panel).made_from(matrix.T.copy())
        multiply = functools.partial(
            calls.product, kernels.targets["product"], panels=panels, outputs=outputs, dtype=dtype
        )
        exact = rounded if dtype == "int8" else lambda x, *_: np.float64(x)
        expected, found = exact(rows) @ exact(matrix, True).T, multiply(rows)
        size = np.linalg.norm(rows, axis=1, keepdims=True)
        np.testing.assert_allclose(found / size, expected / size, 0, 2e-5)
        np.testing.assert_array_equal(multiply(rows[-1:]), found[-1:])
        for is_live in (random.random(count) < 0.97, np.arange(count) % 3 == 1, rows[:, 0] > 0):
            np.testing.assert_array_equal(multiply(rows, is_live=is_live), found * is_live[:, None])

    rows[1], rows[2, 5] = 0, np.nan
    found = np.asarray(multiply(rows))
    assert not found[1].any()
    assert np.isnan(found).all(1).tolist() == [row == 2 for row in range(count)]


def test_the_largest_int8s_overflow_no_sum(kernels):
    """Halves and near halves of a pair's sum are what rounding raises most."""
    pairs = [(a, sign - a) for sign in (1, -1) for a in sign * np.linspace(0, 1, 255)]
    matrix = np.tile(np.float32([*pairs, (1, 1), (1, -1)]), 32)
    rows = np.tile(np.float32([(1, 1), (-1, -1), (1, -1)]), 32)
    panels, target = calls.packed(matrix, "int8"), kernels.targets["product"]
    found = calls.product(target, rows, panels, len(matrix), "int8")
    np.testing.assert_allclose(found, rounded(rows) @ rounded(matrix, True).T, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("queries", "keys", "bias", "channels"),
    [("bhd", "bhmd", "bm", 64), ("bhgrd", "bhmd", "rmbg", 16), ("blhd", "bmhd", "hlm", 80)],
    ids=["one query", "grouped beams", "prefill"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_is_its_formula_and_reads_no_hidden_tail(
    queries, keys, bias, channels, dtype, kernels
):
    random = np.random.default_rng(0)
    sizes = {"b": 5, "h": 3, "g": 2, "r": 3, "l": 41, "m": 43, "d": channels}
    names = (queries, keys, keys, bias)
    q, k, v, added = (random.normal(size=[sizes[n] for n in each]) for each in names)
    k, v = (each.astype(dtype).astype(float) for each in (k, v))
    by_key = np.moveaxis(added, bias.index("m"), -1)
    by_key[random.random(by_key.shape) < 0.3] = -1e9
    by_key[np.arange(43) >= random.integers(1, 40, (*by_key.shape[:-1], 1))] = -1e9
    by_key[..., 0] = 0

    scores = queries[:-1] + "m"
    logits = np.einsum(f"{queries},{keys}->{scores}", q, k)
    logits += np.einsum(f"{bias},{scores}->{scores}", added, np.ones_like(logits))
    expected = np.einsum(f"{scores},{keys}->{queries}", scipy.special.softmax(logits, -1), v)

    np.moveaxis(v, keys.index("m"), 0)[40:] = np.nan
    types = [Type(tuple(mtf.Dimension(n, sizes[n]) for n in each), "float32") for each in names]
    call = Call(live_attention._attention, (), tuple(types), (types[0],))
    settings = (kernels.targets["attention"], mtf.Dimension("m", 43))
    found = jax.jit(functools.partial(call.function, call, *settings))(
        q, k.astype(dtype), v.astype(dtype), added
    )
    np.testing.assert_allclose(found, expected, 0, 3e-5)


def test_attention_gives_the_same_bits_wherever_its_keys_lie_among_hidden_ones(kernels):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(n, 32)).astype(np.float32) for n in (1, 37, 37))

    def attended(before, rows):
        def placed(x, hidden):
            widths = [(before, 100 - 37 - before), *[(0, 0)] * (x.ndim - 1)]
            return np.pad(x, widths, constant_values=hidden)

        by_query, by_key = [0, 0, 0, 32, 0], [0, 0, 0, 0, 32]
        axes = [[1, 1, 1, rows, 100], by_query, by_key, by_key, [0, 0, 0, 0, 1], by_query]
        arrays = (q.repeat(rows, 0), placed(k, 7), placed(v, 7), placed(k[:, 0], -1e9))
        target, own = kernels.targets["attention"], np.zeros(1, np.int32)
        return calls.attention(target, axes, (rows, 32), *arrays, own)[-1]

    np.testing.assert_allclose(attended(0, 1), scipy.special.softmax(k @ q[0] + k[:, 0]) @ v, 1e-4)
    for before, rows in [(5, 1), (16, 3), (63, 6)]:
        np.testing.assert_array_equal(attended(before, rows), attended(0, 1))


@pytest.mark.parametrize("count", [16, 37, 5003])
def test_reductions_are_their_formulas_whatever_the_other_rows(count, kernels):
    x = np.random.default_rng(0).normal(0, 9, (70, count)).astype(np.float32)
    x[1], x[2], x[3, ::2], x[4, 3:] = np.sort(x[1]), np.round(x[2] / 9), -1e9, -np.inf
    for name, formula in [("row_sums", np.sum), ("log_sum_exp", scipy.special.logsumexp)]:
        found = calls.reduced(kernels.targets[name], x)
        np.testing.assert_allclose(found, formula(x.astype(float), -1), 1e-5, 1e-3)
        np.testing.assert_array_equal(calls.reduced(kernels.targets[name], x[-1:]), found[-1:])
    for k in (1, 5, 16):
        values, ids = calls.top_k(kernels.targets["top_k"], x, k)
        np.testing.assert_array_equal(ids, np.argsort(-x, -1, "stable")[:, :k])
        np.testing.assert_array_equal(values, np.take_along_axis(x, np.asarray(ids), -1))


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
def test_copied_rows_are_cut_or_padded_to_their_new_shape(dtype, kernels):
    source = np.arange(120).reshape(2, 3, 5, 4).astype(dtype)
    arrays = [np.full(shape, 9, dtype) for shape in [(3, 3, 5, 4), (3, 3, 2, 4), (3, 4, 7, 4)] * 2]
    clears, pairs = [False] * 3 + [True] * 3, np.array([[1, 0, 9], [0, 2, 3], [-1] * 3], np.int32)
    found = calls.copy_rows(kernels.targets["copy_rows"], clears, arrays, [source] * 6, pairs)
    for array, is_cleared, result in zip(arrays, clears, found, strict=True):
        expected, keys = array.copy(), min(5, array.shape[2])
        expected[[0, 2]] *= not is_cleared
        expected[[0, 2], :3, :keys] = source[[1, 0], :, :keys]
        if not is_cleared:
            expected[2, :, 3:] = 9
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("bindings", [GROUPED, ["d_kv = 16"]], ids=["decoder", "encoder-decoder"])
def test_in_int8_an_answer_does_not_depend_on_its_batch(bindings, tmp_path):
    """Rounding magnifies the last bits of a sum, so only equal bits would keep the texts equal."""
    folder = untrained_on_ids(tmp_path, 1024, [*bindings, "d_model = 512"])
    lengths, random = {"inputs": 24, "targets": 6}, np.random.default_rng(0)
    model, exact = (MtfModel(folder, sequence_length=lengths, quantize=q) for q in ("int8", None))
    prompts = [random.integers(2, 1024, random.integers(1, 20)).tolist() for _ in range(24)]
    together = model.generate(prompts, n_best=1)
    assert [model.generate([each], n_best=1)[0] for each in prompts[:4]] == together[:4]

    targets = [[5, 6, 7, each[0]] for each in prompts]
    scores = model.score(prompts, targets)[0]
    assert [
        model.score([a], [b])[0][0] for a, b in zip(prompts[:4], targets[:4], strict=True)
    ] == scores[:4]
    assert scores == pytest.approx(exact.score(prompts, targets)[0], 0.02)


def test_a_process_that_uses_the_kernels_needs_no_c_compiler_and_imports_no_numba(tmp_path):
    script = (
        "import sys; from mtf_model.backends.xla.kernels import calls, library; import numpy;"
        "target = library.library().targets['row_sums'];"
        "print(calls.reduced(target, numpy.ones((1, 21), 'float32')), 'numba' in sys.modules)"
    )
    variables = {"MTF_MODEL_CACHE": str(tmp_path), "PATH": "", "NUMBA_DISABLE_JIT": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables)
    assert printed == b"[21.] False\n"


def test_a_model_gives_what_it_does_with_xlas_own_kernels(tmp_path, monkeypatch):
    """Its queries share keys, within a window. Cells that are left unset here hold NaN."""
    folder = untrained_on_ids(tmp_path, 12, GROUPED)
    prompts = [[3, 4, 5, 6, 7, 2], [8], [9, 9, 4]]

    def outputs(**options):
        model = MtfModel(folder, sequence_length={"inputs": 8, "targets": 20}, **options)
        found = [model.generate(prompts, beam_size=n, n_best=n) for n in (1, 3)]
        return [each for way in found for best in way for each in best]

    monkeypatch.setattr(cache, "lowered", lambda _, lower: lower())
    monkeypatch.setattr(calls, "unset", lambda _, shape, dtype: jax.lax.full(shape, np.nan, dtype))
    spies = {name: mock.Mock(wraps=getattr(calls, name)) for name in ("product", "attention")}
    with mock.patch.multiple(calls, **spies):
        expected = outputs(mesh_shape="batch:2")
        assert not any(spy.called for spy in spies.values())
        found = outputs()
        assert all(spy.called for spy in spies.values())
    assert [each.text for each in found] == [each.text for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], 1e-4)


@pytest.mark.parametrize("bindings", [GROUPED, ["d_kv = 16"]], ids=["decoder", "encoder-decoder"])
def test_skipping_padding_and_sharing_keys_change_no_result(bindings, tmp_path):
    """A mesh has XLA's kernels, which skip nothing. The logits are large enough to be in blocks."""
    folder = untrained_on_ids(tmp_path, 2**15, [*bindings, "d_model = 256", "d_ff = 256"])
    lengths, random = {"inputs": 24, "targets": 24}, np.random.default_rng(0)
    one, mesh = (MtfModel(folder, sequence_length=lengths, mesh_shape=f"batch:{n}") for n in (1, 2))
    prompts, targets = (
        [random.integers(2, 2**15, random.integers(1, 23)).tolist() for _ in range(30)]
        for _ in range(2)
    )
    scores = [model.score(prompts, targets)[0] for model in (one, mesh)]
    np.testing.assert_allclose(*scores, 0, 1e-3)
    if bindings is not GROUPED:
        states = [np.concatenate(model.encode(prompts)) for model in (one, mesh)]
        np.testing.assert_allclose(*states, 0, 1e-4)

    options = {"num_return_sequences": 3, "top_k": 3, "seed": 0, "max_new_tokens": 5}
    # The second call gets the KV cache that the first has left.
    for some in (prompts[:5], prompts[5:10]):
        assert one.generate(some, **options) == mesh.generate(some, **options)


def test_many_calls_keep_no_more_threads_or_kv_caches_than_one(tmp_path):
    """Each thread has a heap of its own, so threads that linger would make the process grow."""
    model = MtfModel(untrained_on_ids(tmp_path, 12, ["d_kv = 16"]), sequence_length=8)

    def held_after(calls):
        for _ in range(calls):
            model.generate([[3, 4, 5]] * 40)
        runners = sum(type(each).__name__ == "ModelRunner" for each in gc.get_objects())
        return threading.active_count(), runners

    gc.collect()
    gc.disable()
    try:
        assert np.all(np.greater_equal(held_after(2), held_after(5)))
    finally:
        gc.enable()

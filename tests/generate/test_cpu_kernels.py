"""Our CPU kernels against NumPy's formulas, with each instruction set."""

import functools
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


def rounded(rows):
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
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
        exact = rounded if dtype == "int8" else np.float64
        expected, found = exact(rows) @ exact(matrix).T, multiply(rows)
        size = np.linalg.norm(rows, axis=1, keepdims=True)
        np.testing.assert_allclose(found / size, expected / size, 0, 2e-5)
        np.testing.assert_array_equal(multiply(rows[-1:]), found[-1:])

    rows[1], rows[2, 5] = 0, np.nan
    found = np.asarray(multiply(rows))
    assert not found[1].any()
    assert np.isnan(found).all(1).tolist() == [row == 2 for row in range(count)]


@pytest.mark.parametrize(
    ("queries", "keys", "bias", "channels"),
    [("bhd", "bhmd", "bm", 64), ("bhgrd", "bhmd", "rmbg", 16), ("blhd", "bmhd", "hlm", 80)],
    ids=["one query", "grouped beams", "prefill"],
)
def test_attention_is_its_formula_and_reads_no_hidden_tail(queries, keys, bias, channels, kernels):
    random = np.random.default_rng(0)
    sizes = {"b": 5, "h": 3, "g": 2, "r": 3, "l": 41, "m": 43, "d": channels}
    names = (queries, keys, keys, bias)
    q, k, v, added = (random.normal(size=[sizes[n] for n in each]) for each in names)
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
    found = jax.jit(functools.partial(call.function, call, *settings))(q, k, v, added)
    np.testing.assert_allclose(found, expected, 0, 3e-5)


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

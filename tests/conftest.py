import gc
import hashlib
import logging
import os
import pathlib
import shutil
import tempfile

os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
_CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("MTF_MODEL_CACHE", _CACHE.name)

import filelock
import gin
import jax
import pytest
import toy

import mtf_model
from mtf_model import cli

SHARED = pathlib.Path(__file__).resolve().parents[2] / "shared"
# These start first, so that no worker is left with one of them when the others have finished.
SLOWEST_FILES = (
    *("test_examples.py", "test_hosts.py", "test_lowering_rules.py", "test_long_runs.py"),
    *("test_references.py", "test_layers.py", "test_meshes.py", "test_decoding.py"),
    *("test_controls_against_transformers.py", "test_server.py", "test_training.py"),
    *("test_pipelines.py", "test_memory_options.py", "test_compat.py", "test_stablehlo.py"),
    *("test_repeated_blocks.py", "test_gpt2.py", "test_engine.py", "test_export.py"),
    *("test_fused_attention.py", "test_against_torch.py", "test_frozen_weights.py"),
)
OPTIMIZED_FILES = (
    *("test_references.py", "test_gpt2.py", "test_controls_against_transformers.py"),
    *("test_in_transformers.py", "test_cpu_kernels.py", "test_lowering_rules.py"),
)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--quick", action="store_true", help="run only the tests marked quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a cheap and telling test, run with --quick")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("long") and not config.getoption("--long"):
            return False
        return bool(item.get_closest_marker("quick")) or not config.getoption("--quick")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items[:] = sorted(filter(is_wanted, items), key=lambda i: places.get(i.path.name, len(places)))


def pytest_collection_finish():
    """Keeps the garbage collector from searching the libraries' own objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="module", autouse=True)
def _optimizer(request):
    """Turns off LLVM's optimizer, which takes most of a tiny model's time. XLA's own passes stay.

    It stays on with --long, for real models and for the lowering rules. Subprocesses inherit it.
    """
    is_off = not request.config.getoption("--long") and request.path.name not in OPTIMIZED_FILES
    jax.config.update("jax_disable_most_optimizations", is_off)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_off)


@pytest.fixture(scope="module", autouse=True)
def _free_programs():
    """Each compiled program holds memory mappings, of which the kernel allows only 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


def require(is_there, reason):
    """Skips a test that needs something which this machine lacks. In CI, it fails instead."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(params=["xla", "estimator"])
def runtime(request):
    return request.param


@pytest.fixture(scope="session")
def shared():
    require(SHARED.is_dir(), f"The reference data is not in {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def torch_python():
    """A Python that has torch and transformers, and not this package."""
    python = os.environ.get("TORCH_PYTHON", str(toy.ROOT / ".venv-torch/bin/python"))
    require(shutil.which(python), f"There is no {python}. Run scripts/environment --torch")
    return python


@pytest.fixture(autouse=True)
def _clean_gin():
    yield
    gin.clear_config()


@pytest.fixture
def notices():
    """The lines that the package has logged."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("mtf_model").addHandler(handler)
    yield lines
    logging.getLogger("mtf_model").removeHandler(handler)


@pytest.fixture
def command(capsys):
    """Runs `mtf-model` in this process, and returns its exit status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with the toy task's files and vocabulary. The task is registered as "toy"."""
    folder = tmp_path_factory.mktemp("data")
    toy.write_files(folder)
    mtf_model.register_task("toy", train=folder / "train.csv", validation=folder / "test.csv")
    return folder


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Returns the folder of a name, which `fill` fills in whichever worker asks for it first."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder_of(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with filelock.FileLock(root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                fill(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def trained(data, made_once):
    """Returns the directory of a model that has learned the toy task. Do not train in it."""

    def directory_of(model_type="bitransformer"):
        options = {"model_type": model_type, "learning_rate_schedule": 0.03, "batch_size": 16}
        return made_once(
            model_type,
            lambda path: toy.model(path, data, **options).train("toy", toy.TRAINED_STEPS),
        )

    return directory_of


@pytest.fixture
def copy_of_trained(trained, tmp_path):
    return pathlib.Path(shutil.copytree(trained(), tmp_path / "copy"))


@pytest.fixture(scope="session")
def untrained(data, tmp_path_factory):
    """The directory of an encoder-decoder at step 0. Do not train in it."""
    path = tmp_path_factory.mktemp("untrained")
    toy.model(path, data).train("toy", 0)
    return path


@pytest.fixture(scope="session")
def five_steps(data, made_once):
    """Trains for five steps from seed 0, once for each set of options, and saves every step."""

    def run(model_type, bindings, **options):
        options = {**toy.SGD, "model_type": model_type, "save_checkpoints_steps": 1, **options}

        def train(path):
            model = toy.model(path, data, bindings, **options)
            model.train("toy", 0)
            model.train("toy", 5)

        return made_once(hashlib.sha256(repr((bindings, options)).encode()).hexdigest()[:16], train)

    return run

"""One declaration gives a setting its argument, flag, gin binding and row in the reference."""

import inspect
import runpy

import pytest
import toy

from mtf_model import MtfModel, UsageError


def test_the_reference_has_the_declared_settings():
    script = runpy.run_path(str(toy.ROOT / "scripts/maintenance/write_reference.py"))
    page = script["REFERENCE"].read_text()
    assert page == script["rewritten"](page), "Run scripts/maintenance/write_reference.py."
    for name in inspect.signature(MtfModel).parameters:
        assert f"| `{name}` |" in page


def test_the_signature_is_typed_and_enforced(tmp_path):
    parameters = inspect.signature(MtfModel).parameters
    assert (parameters["log_every"].annotation, parameters["log_every"].default) == (int, 10)
    with pytest.raises(TypeError, match=r"'log_evry' is not a keyword.*'log_every'"):
        MtfModel(tmp_path, log_evry=1)


@pytest.mark.parametrize(
    ("options", "bindings"),
    [
        ({"learning_rate": 0.25, "save_every": 2}, []),
        ({}, ["MtfModel.learning_rate = 0.25", "MtfModel.save_every = 2"]),
    ],
)
def test_python_and_gin_take_the_names_of_the_flags(options, bindings, data, tmp_path):
    toy.model(tmp_path, data, bindings, **options).train("toy", 3)
    assert toy.logged(tmp_path, "learning_rate") == [0.25] * 3
    assert toy.steps(tmp_path) == [2, 3]


def test_two_names_for_one_setting_are_refused(tmp_path):
    with pytest.raises(UsageError, match="save_every=2 and save_checkpoints_steps=3 are two names"):
        MtfModel(tmp_path, save_every=2, save_checkpoints_steps=3)
    with pytest.raises(UsageError, match=r"^save_every=0 must be a whole number"):
        MtfModel(tmp_path, save_every=0)

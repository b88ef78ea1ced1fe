"""A directory with adapters, a tokenizer.json, a template and held-out rows opens whole."""

import json
import shutil

import format_3
import pytest
import toy

from mtf_model import MtfModel


@pytest.mark.parametrize("name", ["format-1-lora", "format-3"])
def test_a_tuned_directory_opens_keeps_its_split_and_resumes(name, tmp_path):
    run = shutil.copytree(toy.FIXTURES / name / "model", tmp_path / "run")
    expected = json.loads((toy.FIXTURES / name / "expected.json").read_text())
    model = MtfModel(run, log_every=1, validate_every=0)

    def check_the_saved_step():
        for key, values in format_3.figures(model, tmp_path, format_3.SAVED).items():
            assert values == pytest.approx(expected[key], abs=1e-4), key

    check_the_saved_step()
    model.train(format_3.task(tmp_path), format_3.SAVED + format_3.FURTHER)
    assert toy.logged(run, "loss") == pytest.approx(expected["losses"], abs=1e-4)
    assert json.loads((run / "mtf_model.json").read_text())["format"] == 3
    check_the_saved_step()
    assert format_3.figures(model, tmp_path, -1)["held_out"][0] == expected["held_out"][0]

"""An export holds no templates, and says so."""

import json
import shutil

from mtf_model import MtfModel


def test_an_export_names_the_templates_to_apply(untrained, notices, tmp_path):
    directory = shutil.copytree(untrained, tmp_path / "model")

    def export(name):
        notices.clear()
        MtfModel(directory).export(tmp_path / name, format="huggingface")
        return [line for line in notices if "template" in line]

    assert export("plain") == []
    saved = {"toy": {"template": "translate: {text}"}, "other": {"column": "inputs"}}
    record = json.loads((directory / "model.ckpt-0.json").read_text())
    record["history"]["sources"] = saved
    (directory / "model.ckpt-0.json").write_text(json.dumps(record))
    (notice,) = export("templated")
    assert "'translate: {text}'" in notice
    assert "yourself" in notice

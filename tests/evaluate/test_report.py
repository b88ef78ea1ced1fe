"""The report says which run it is about."""

import re

import toy


def test_the_report_names_the_model_the_data_and_the_settings(untrained, data, tmp_path):
    model = toy.model(tmp_path / "run", data, lora_rank=2, learning_rate=0.02, log_every=10)
    model.finetune("toy", 2, untrained)
    figure = model.report(tmp_path / "report.html")
    cells = re.findall("<th>(.*?)</th><td>(.*?)</td>", (tmp_path / "report.html").read_text())
    facts = dict(cells)
    assert facts["Model"] == str(untrained)
    assert "train.csv" in facts["Data"]
    assert (facts["Steps"], facts["Highest learning rate logged"]) == ("0 to 2", "0.02")
    assert (facts["lora_rank"], facts["batch_size"]) == ("2", "4")
    assert list(figure.axes[0].lines[0].get_xdata()) == [1, 2]

"""The lengths, batch size and learning rate that a new run takes from its data."""

import json

import pytest
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.layers import AdamW

UNSET = {"batch_size": None, "sequence_length": None}


def words(count):
    return " ".join(["red"] * count)


def chosen(notices):
    return [line for line in notices if line.startswith("Chosen for this data")]


def test_a_new_run_fits_its_data_and_keeps_that_when_it_resumes(untrained, data, tmp_path, notices):
    # With their ends, inputs have 8 tokens and targets 4, but for one long input and an outlier.
    rows = [(words(7), words(3))] * 2046 + [(words(59), words(3)), (words(400), words(3))]
    task, run = toy.task(tmp_path, rows), tmp_path / "run"
    MtfModel(run, log_every=1).finetune(task, 4, untrained)
    model = MtfModel(run, log_every=1)
    assert (model.sequence_length, model.batch_size) == ({"inputs": 64, "targets": 32}, 8)
    assert chosen(notices) == [
        "Chosen for this data: sequence_length inputs=64,targets=32; batch_size 8; a learning rate "
        "of 0.01 that falls to 0 over the second half of the run. A step has about 63 examples, "
        "and 0.049% of the examples are cut."
    ]
    assert toy.logged(run, "learning_rate") == pytest.approx([0.01, 0.01, 0.01, 0.005])
    assert toy.logged(run, "examples")[-1] == pytest.approx(4 * 64, abs=16)

    notices.clear()
    (states,) = model.encode([words(100)])
    assert len(states) == 101
    assert len(MtfModel(run, sequence_length=20).encode(words(100))) == 20

    model.finetune("toy", 4, untrained)
    assert (chosen(notices), model.sequence_length["inputs"], model.batch_size) == ([], 64, 8)


@pytest.mark.parametrize(
    ("options", "bindings", "lengths", "rows"),
    [
        ({"sequence_length": 24}, [], (24, 24), 1),
        ({"batch_size": 5}, [], (16, 16), 5),
        ({"batch_size": ("tokens_per_batch", 1536)}, [], (16, 16), 96),
        ({"microbatches": 3, "mesh_shape": "batch:2"}, [], (16, 16), 6),
        ({}, ["utils.run.sequence_length = 40", "utils.run.batch_size = 3"], (40, 40), 3),
    ],
)
def test_what_is_given_is_kept(options, bindings, lengths, rows, data, tmp_path):
    toy.model(tmp_path, data, bindings, **{**UNSET, **options}).train("toy", 0)
    saved = MtfModel(tmp_path)
    assert (tuple(saved.sequence_length.values()), saved.batch_size) == (lengths, rows)


@pytest.mark.parametrize(
    ("options", "is_chosen"),
    [
        ({}, True),
        ({"optimizer": "adafactor"}, True),
        toy.long({"optimizer": "adamw"}, False),
        ({"learning_rate": 0.1}, False),
        toy.long({"extra_gin_bindings": "learning_rate_schedule_noam.multiplier = 2"}, False),
    ],
)
def test_only_adafactors_own_schedule_is_replaced(options, is_chosen, untrained, tmp_path, notices):
    MtfModel(tmp_path).import_pretrained(untrained)
    MtfModel(tmp_path, **options).train("toy", 1)
    assert ("a learning rate of" in "".join(chosen(notices))) == is_chosen


def test_an_optimizer_by_name_is_that_class(data, tmp_path):
    toy.model(tmp_path / "class", data, optimizer=AdamW).train("toy", 1)
    toy.model(tmp_path / "name", data, optimizer="adamw").train("toy", 0)
    toy.model(tmp_path / "name", data).train("toy", 1)
    toy.assert_close(toy.tensors(tmp_path / "name"), toy.tensors(tmp_path / "class"), 0)
    with pytest.raises(UsageError, match=r"'adam' is unknown. Use one of: adafactor, adamw"):
        MtfModel(tmp_path, optimizer="adam")


def test_lengths_that_are_given_later_apply_to_inference_too(data, tmp_path):
    toy.model(tmp_path, data, **UNSET).train("toy", 0)
    record = tmp_path / "model.ckpt-0.json"
    assert json.loads(record.read_text())["inference_lengths"] == {"inputs": 512, "targets": 512}
    toy.model(tmp_path, data).train("toy", 1)
    assert len(MtfModel(tmp_path).encode(words(100))) == toy.LENGTHS["inputs"]

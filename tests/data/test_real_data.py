"""Whole commands on plain text, and on public data sets as they were published."""

import json

import pytest
import seqio
import toy


@pytest.mark.parametrize(
    ("objective", "preset"),
    [("span_corruption", "t5.1.0.tiny"), toy.long("prefix_lm", "t5.1.0.tiny"), ("lm", "lm.tiny")],
)
def test_pre_training_on_plain_text(objective, preset, command, tmp_path):
    text, spiece = tmp_path / "text.txt", tmp_path / "spiece.model"
    text.write_text("".join(f"{inputs} {targets} {inputs}\n" for inputs, targets in toy.TRAIN))
    assert (
        command(
            "vocabulary",
            "--data",
            text,
            "--output_file",
            spiece,
            "--vocab_size",
            290,
            "--extra_ids",
            8,
        )[0]
        == 0
    )
    vocabulary = seqio.SentencePieceVocabulary(str(spiece))
    assert (vocabulary.eos_id, vocabulary.decode(vocabulary.encode("日本"))) == (1, "日本")

    status, _, errors = command(
        *("train", "--model_dir", tmp_path / "run", "--data", text, "--objective", objective),
        *(
            "--gin_file",
            preset,
            "--gin_param",
            "num_layers=1",
            "--vocabulary",
            spiece,
            "--steps",
            40,
        ),
        *("--batch_size", 8, "--sequence_length", 24, "--learning_rate", 0.03, "--log_every", 1),
    )
    assert status == 0, errors
    losses = toy.logged(tmp_path / "run", "loss")
    assert losses[-1] < losses[0] - 2


@pytest.mark.parametrize(
    ("files", "columns", "metric", "examples"),
    [
        toy.long("{0}/banking77/test.csv", [], "accuracy", 3080),
        ("{0}/webquestions/validation.json", ["--columns", "qText,answers"], "accuracy", 755),
        toy.long("{0}/ntrex/newstest2019.en.txt,{0}/ntrex/newstest2019.de.txt", [], "bleu", 1997),
    ],
)
def test_the_published_data_sets_train_and_evaluate(
    files, columns, metric, examples, shared, command, tmp_path
):
    common = ["--model_dir", tmp_path, "--data", files.format(shared / "data"), *columns]
    common += ["--sequence_length", 12, "--batch_size", 64]
    model = ("--gin_file", "t5.1.0.tiny", "--gin_param", "num_layers=1", "--vocabulary", "bytes")
    status, _, errors = command("train", *common, *model, "--steps", 2)
    assert status == 0, errors
    metrics = json.loads(command("eval", *common, "--metrics", metric, "--json")[1])
    scores = [float(line) for line in command("score", *common)[1].splitlines()]
    assert metrics["examples"] == len(scores) == examples
    assert metrics["loss"] == pytest.approx(-sum(scores) / metrics["tokens"], abs=1e-4)
    assert metrics.keys() & {"accuracy", "bleu"} == {metric}

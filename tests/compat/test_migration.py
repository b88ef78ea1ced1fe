"""What t5's users bring: its command's flags and gin files, published configs, and plain text."""

import json
import shutil
import threading

import numpy as np
import pytest
import seqio
import toy

from mtf_model import MtfModel

import t5.data  # isort: skip

CONFIGS = {
    "code-completion-pretrain": 60,
    "code-completion-slanted": 60,
    "kgt5": 223,
    "lance-pretrain": 60,
    "t5x-tiny": None,
    "vipubmed-11b": 11307,
    "vipubmed-base": 247,
}
SHRINK = [
    *("num_layers = 1", "make_layer_stack.num_layers = 1", "Unitransformer.d_model = 16"),
    *("DenseReluDense.hidden_size = 16", "SelfAttention.num_heads = 2"),
    *("SelfAttention.key_value_size = 4", "run.init_checkpoint = None"),
]


def gin_flags(*files, **bindings):
    params = [
        f"--gin_param={name.replace('__', '.')} = {value!r}" for name, value in bindings.items()
    ]
    return [*(f"--gin_file={file}" for file in files), *params]


def test_the_gin_command_trains_from_a_tsv_file_then_infers_and_scores(command, trained, tmp_path):
    run, rows = tmp_path / "run", tmp_path / "rows.tsv"
    rows.write_text("".join(f"{inputs}\t{targets}\n" for inputs, targets in toy.TRAIN))
    status, _, errors = command(
        f"--model_dir={run}",
        "--gin_param=utils.run.train_dataset_fn = @t5.models.mesh_transformer.tsv_dataset_fn",
        *gin_flags(
            "learning_rate_schedules/constant_0_001.gin",
            tsv_dataset_fn__filename=str(rows),
            utils__run__init_checkpoint=f"{trained()}/model.ckpt-400",
            utils__run__train_steps=402,
            utils__run__sequence_length=toy.LENGTHS,
            utils__run__batch_size=("tokens_per_batch", 48),
            utils__run__perplexity_eval_steps=5,
        ),
    )
    assert status == 0, errors
    assert [line for line in errors.splitlines() if "not used" in line] == [
        "warning: The gin binding run.perplexity_eval_steps was not used."
    ]
    assert toy.logged(run, "learning_rate") == pytest.approx([0.001])
    assert (run / "commands" / "command").exists()

    for name, lines in (("in", toy.INPUTS), ("wanted", toy.TARGETS)):
        (tmp_path / name).write_text("\n".join(lines))
    paths = {"input_filename": f"{tmp_path}/in", "output_filename": f"{tmp_path}/out"}
    assert (
        command(f"--model_dir={run}", *gin_flags("infer.gin", "beam_search.gin", **paths))[0] == 0
    )
    model = MtfModel(run)
    assert (tmp_path / "out-402").read_text().splitlines() == model.generate(
        toy.INPUTS, beam_size=4
    )
    assert (
        command(
            f"--model_dir={run}",
            *gin_flags("infer.gin", "sample_decode.gin", MtfModel__seed=1, **paths),
        )[0]
        == 0
    )
    assert (tmp_path / "out-402").read_text().splitlines() == model.generate(
        toy.INPUTS, temperature=1.0, seed=1
    )

    paths = {
        f"{name}_filename": f"{tmp_path}/{file}"
        for name, file in (("inputs", "in"), ("targets", "wanted"), ("scores", "s"))
    }
    assert command(f"--model_dir={run}", *gin_flags("score_from_file.gin", **paths))[0] == 0
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "s.scores"), model.score(toy.INPUTS, toy.TARGETS)[0], 0, 1e-5
    )


def test_the_gin_command_and_the_model_api_evaluate_alike(command, copy_of_trained):
    where = f"--model_dir={copy_of_trained}"
    task = {
        "MIXTURE_NAME": "toy",
        "utils__run__dataset_split": "validation",
        "utils__run__batch_size": 24,
    }
    metrics = MtfModel(copy_of_trained, batch_size=24).eval("toy")
    accuracy, loss = (f"{name} {metrics[name]:.5g}" for name in ("accuracy", "loss"))
    assert f"{accuracy}, {loss}" in command(where, *gin_flags("dataset.gin", "eval.gin", **task))[1]
    assert (
        f"step 400, {loss}"
        in command(where, *gin_flags("dataset.gin", "perplexity_eval.gin", **task))[1]
    )
    api = ("--use_model_api", "--mode=eval", "--mixture_or_task=toy", "--batch_size=24")
    assert (
        f"{accuracy}, {loss}"
        in command(where, *api, "--checkpoint_mode=specific", "--checkpoint_steps=400")[1]
    )
    assert "--mode needs --use_model_api" in command(where, "--mode=eval")[2]


def test_the_model_api_fine_tunes_with_an_objective_from_gin(command, untrained, data, tmp_path):
    def texts(split, shuffle_files):
        return toy.tf.data.Dataset.from_tensor_slices({"targets": [" ".join(toy.INPUTS)]})

    t5.data.TaskRegistry.add(
        "unlabelled",
        dataset_fn=texts,
        splits=["train"],
        text_preprocessor=[],
        token_preprocessor=t5.data.preprocessors.unsupervised,
        sentencepiece_model_path=data / "words.model",
    )
    flags = (
        "--use_model_api=true",
        "--mode=finetune",
        "--mixture_or_task=unlabelled",
        "--train_steps=1",
    )
    lengths = ("--input_sequence_length=12", "--target_sequence_length=10", "--batch_size=4")
    objective = gin_flags("objectives/span_3_15_u_u.gin", inputs_length=12)
    status, _, errors = command(
        f"--model_dir={tmp_path}",
        f"--pretrained_model_dir={untrained}",
        *flags,
        *lengths,
        *objective,
    )
    assert status == 0, errors
    assert toy.steps(tmp_path) == [1]


def test_eval_keeps_watching_and_can_score(copy_of_trained, untrained, data):
    seen = []

    def mean_score(targets, predictions):
        seen.append(np.mean(predictions))
        if len(seen) == 2:
            raise KeyboardInterrupt
        for path in untrained.glob("model.ckpt-0.*"):
            shutil.copy(path, copy_of_trained)
        pointer = 'model_checkpoint_path: "model.ckpt-0"'
        threading.Timer(0.1, (copy_of_trained / "checkpoint").write_text, [pointer]).start()
        return {}

    task = toy.mtf_model.register_task(
        "watched", validation=data / "test.csv", vocabulary=data / "words.model"
    )
    plain = seqio.Task(
        "watched", task.source, task.output_features, task.preprocessors, metric_fns=[mean_score]
    )
    with pytest.raises(KeyboardInterrupt):
        MtfModel(copy_of_trained, batch_size=24).eval(plain, None, eval_with_score=True)
    assert seen[1] < seen[0] - 5 < 0


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_plans_trains_and_describes_a_pretrained_model(
    name, shared, data, tmp_path, command
):
    config = shared / "configs" / f"{name}.gin"
    status, output, errors = command("plan", "--gin_file", config, "--json")
    assert status == 0, errors
    assert CONFIGS[name] in (None, int(json.loads(output)["parameters"] / 1e6 + 0.4))

    small = [
        *(f"--gin_param={binding}" for binding in SHRINK),
        "--batch_size=2",
        "--sequence_length=12",
    ]
    common = ["--data", data / "train.csv", "--vocabulary", data / "words.model", *small]
    # The oldest config is trained for real. For the rest, 0 steps build the graph and save it.
    steps = int(name == "kgt5")
    status, _, errors = command(
        "train", "--model_dir", tmp_path / "a", "--gin_file", config, "--steps", steps, *common
    )
    assert status == 0, errors
    shutil.copyfile(config, tmp_path / "a" / "operative_config.gin")
    status, _, errors = command(
        "train",
        "--model_dir",
        tmp_path / "b",
        "--pretrained",
        tmp_path / "a",
        "--steps",
        0,
        *common,
    )
    assert status == 0, errors
    toy.assert_close(toy.weights(tmp_path / "b"), toy.weights(tmp_path / "a"), 0)


@pytest.mark.parametrize(
    ("objective", "preset"),
    [("span_corruption", "t5.1.0.tiny"), ("prefix_lm", "t5.1.0.tiny"), ("lm", "lm.tiny")],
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
    ("files", "flags"),
    [
        ("{0}/banking77/test.csv", []),
        ("{0}/webquestions/validation.json", ["--columns", "qText,answers"]),
        ("{0}/ntrex/newstest2019.en.txt,{0}/ntrex/newstest2019.de.txt", ["--metrics", "bleu"]),
    ],
)
def test_the_published_data_sets_train_and_evaluate(files, flags, shared, command, tmp_path):
    common = [
        "--model_dir",
        tmp_path,
        "--data",
        files.format(shared / "data"),
        "--sequence_length",
        12,
        "--batch_size",
        64,
    ]
    model = ("--gin_file", "t5.1.0.tiny", "--gin_param", "num_layers=1", "--vocabulary", "bytes")
    assert (
        command("train", *common, *model, "--steps", 2, *(flags if "--columns" in flags else []))[0]
        == 0
    )
    metrics = json.loads(command("eval", *common, *flags, "--json")[1])
    assert metrics["examples"] > 700
    assert 0 < metrics["loss"] < 7
    assert ("bleu" in metrics) != ("accuracy" in metrics)

"""That damage to a model's files, or a stream that cannot be used, is reported by its cause."""

import ast
import functools
import json
import os
import pathlib
import random
import re
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
import toy
from t5_folders import KINDS, random_tensors, write_folder

from mtf_model import MtfModel

FORMAT_1 = toy.FIXTURES / "format-1" / "model"
ODD_VALUES = [None, {}, [], "", "text", -1, 0.5, True, 10**30, float("nan"), [[]], {"a": 1}]
PLOTTED = ("step", "loss", "learning_rate", "gradient_norm", "tokens_per_second")
# More finds more, at the cost of time: MTF_MODEL_DAMAGES=200 pytest -k named_or_borne.
DAMAGES = int(os.environ.get("MTF_MODEL_DAMAGES", "8"))


def with_a_field_damaged(value, generator):
    if not isinstance(value, dict) or not value or generator.random() < 0.1:
        return generator.choice(ODD_VALUES)
    name = generator.choice(sorted(value))
    if generator.random() < 0.2:
        return {key: field for key, field in value.items() if key != name}
    return {**value, name: with_a_field_damaged(value[name], generator)}


def with_a_line_damaged(name, line, generator):
    if name.endswith(".jsonl"):
        return json.dumps(with_a_field_damaged(json.loads(line), generator))
    return f"{line.partition('=')[0]}= {generator.choice(ODD_VALUES)!r}"


def damaged_versions(name, content, generator):
    """Yields the content emptied, cut, zeroed and then changed at random, as its format allows."""
    yield b""
    yield content[: generator.randrange(len(content))]
    yield bytes(len(content))
    for number in range(DAMAGES - 3):
        if number % 3 == 0:
            changed = bytearray(content)
            for _ in range(generator.choice([1, 1, 20])):
                changed[generator.randrange(min(len(content), 8192))] = generator.randrange(256)
            yield bytes(changed)
        elif name.endswith(".json"):
            yield json.dumps(with_a_field_damaged(json.loads(content), generator)).encode()
        elif name.endswith((".gin", ".jsonl")):
            lines = content.decode().splitlines()
            place = generator.choice([n for n, text in enumerate(lines) if text[:1] not in "#"])
            lines[place] = with_a_line_damaged(name, lines[place], generator)
            yield "\n".join(lines).encode()
        else:
            yield content[: generator.randrange(len(content))]


def check_damage(command, source, name, copy, arguments, result_of, is_faithful=None):
    """Runs a command on each damaged version of a file, and compares it with the undamaged run.

    The command must name the file's model in an error, or else give the same result. Where a format
    has no checksum, damage can leave a valid file that says something else. Then
    `is_faithful(original, damaged, expected, result)` decides. With no `result_of`, the command
    must be refused every time.
    """

    def run(content):
        shutil.rmtree(copy.parent, ignore_errors=True)
        shutil.copytree(source, copy)
        (copy / name).write_bytes(content)
        status, output, errors = command(*arguments)
        assert status == 0 or (status == 2 and str(copy) in errors), errors
        assert status or result_of, output
        return None if status else result_of(output), errors

    original = (source / name).read_bytes()
    expected, errors = run(original)
    assert (expected is None) == (result_of is None), errors
    for number, content in enumerate(damaged_versions(name, original, random.Random(name))):
        result, errors = run(content)
        is_named = result is None or f"warning: {copy / name}" in errors
        if not is_named and result != expected:
            assert is_faithful, (number, errors)
            assert is_faithful(original, content, expected, result), (number, errors)


def weights_and_scores(folder):
    weights = {name: np.asarray(value).tobytes() for name, value in toy.tensors(folder).items()}
    return weights, MtfModel(folder).score(toy.INPUTS[:4], toy.TARGETS[:4])


def is_a_valid_edit(original, edited):
    """Whether JSON differs only as a user might edit it: fields are unset, or keep their types."""
    if isinstance(original, dict) and isinstance(edited, dict):
        return all(is_a_valid_edit(value, edited.get(key)) for key, value in original.items())
    return edited is None or type(edited) is type(original)


def is_a_faithful_import(original, damaged, expected, result):
    if original.startswith(b"{"):
        return is_a_valid_edit(json.loads(original), json.loads(damaged))

    def changed_bytes(first, second):
        return np.count_nonzero(np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8))

    # A changed byte of a safetensors file may change the one weight that it is in, and no other.
    in_weights = sum(changed_bytes(value, result[0][name]) for name, value in expected[0].items())
    return 0 < in_weights <= 4 * changed_bytes(original, damaged)


def has_other_figures(original, damaged, *_):
    logs = [map(json.loads, log.splitlines()) for log in (original, damaged)]
    first, second = ([[line.get(key) for key in PLOTTED] for line in log] for log in logs)
    return first != second


def flips_a_boolean(original, damaged, *_):
    """Mesh TensorFlow takes any value for a boolean, so that `= {}` means `= False`."""
    lines = zip(original.decode().splitlines(), damaged.decode().splitlines(), strict=False)
    ((old, new),) = [[line.partition("= ")[2] for line in two] for two in lines if two[0] != two[1]]
    return old == str(not ast.literal_eval(new))


def check_import(command, source, name, tmp_path):
    copy, run = tmp_path / "work" / "model", tmp_path / "work" / "run"
    arguments = ("import", copy, "--model_dir", run)
    check_damage(
        command, source, name, copy, arguments, lambda _: weights_and_scores(run),
        is_a_faithful_import,
    )  # fmt: skip


@pytest.mark.parametrize("name", sorted(os.listdir(FORMAT_1)))
def test_damage_to_a_directory_is_named_or_borne(name, command, data, tmp_path):
    copy, plot = tmp_path / "work" / "model", tmp_path / "plot.svg"
    check = functools.partial(check_damage, command, FORMAT_1, name, copy)

    def curves(_):
        return re.findall(r' d="([^"]*)"', plot.read_text())

    (tmp_path / "in.txt").write_text("red\n")
    predict = ("predict", "--model_dir", copy, "--input_file", tmp_path / "in.txt")
    train = ("train", "--model_dir", copy, "--data", data / "train.csv", "--steps", 4)
    if name == "metrics.jsonl":
        check(("report", "--model_dir", copy, "--output_file", plot), curves, has_other_figures)
    elif name == "operative_config.gin":
        check(train, lambda _: weights_and_scores(copy), flips_a_boolean)
    elif name == "model.ckpt-3.json":
        check(train, lambda _: weights_and_scores(copy))
        check((*predict, "--checkpoint_step", "best"), None)  # This run was never validated.
    else:
        check(predict, lambda output: (output, MtfModel(copy).score(["red"], ["rot"])))


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "spiece.model",
    ],
)
def test_damage_to_a_hugging_face_folder_is_named_or_borne(name, command, data, tmp_path):
    config = {**KINDS["t5"], "dropout_rate": 0.1, "feed_forward_proj": "relu"}
    source = write_folder(tmp_path / "theirs", data, config, random_tensors(KINDS["t5"]))
    check_import(command, source, name, tmp_path)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """A Hugging Face folder of a very small GPT-2."""
    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(toy.INPUTS, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    task = toy.task(folder, toy.TEST)
    model = MtfModel(
        folder / "ours",
        gin_file="gpt2.tiny",
        extra_gin_bindings="num_layers = 1",
        vocabulary=folder / "tokenizer.json",
        sequence_length=16,
    )
    model.train(task, 0)
    return pathlib.Path(model.export(folder / "theirs", format="huggingface"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damage_to_a_gpt2_folder_is_named_or_borne(name, command, gpt2, tmp_path):
    check_import(command, gpt2, name, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("operative_config.gin", "", "operative_config.gin is empty"),
        (
            "mtf_model.json",
            '{"format": 1, "vocabulary": {}}',
            "damaged: it lacks vocabulary.inputs",
        ),
        ("mtf_model.json", '{"vocabulary": {}}', "mtf_model.json is damaged: it lacks format"),
        ("mtf_model.json", "[" * 10**6, "mtf_model.json is damaged"),
        ("model.ckpt-400.json", '{"data": {"rows": "2"}}', "data.rows is '2', and must be a whole"),
    ],
    ids=["empty config", "no vocabularies", "no format", "nested", "position"],
)
def test_an_error_says_what_is_wrong_with_a_file(name, content, message, command, copy_of_trained):
    (copy_of_trained / name).write_text(content)
    arguments = ("--model_dir", copy_of_trained, "--task", "toy", "--steps", 401)
    status, _, errors = command("train", *arguments)
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("global_step", [1, 2], "is not a number of steps"),
        ("global_step", -3, "is not a number of steps"),
        ("decoder/rms_norm/scale", ["a"] * 32, "holds text in place of numbers"),
    ],
)
def test_a_checkpoint_of_other_things_is_refused(name, value, message, command, copy_of_trained):
    tensors = {**toy.tensors(copy_of_trained), name: value}
    tf.raw_ops.SaveV2(
        prefix=str(copy_of_trained / "model.ckpt-400"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.constant(tensor) for tensor in tensors.values()],
    )
    status, _, errors = command("import", copy_of_trained, "--model_dir", copy_of_trained / "new")
    assert (status, message in errors) == (2, True), errors


def test_a_config_cut_between_two_lines_is_refused(command, copy_of_trained):
    config = copy_of_trained / "operative_config.gin"
    config.write_text("".join(config.read_text().splitlines(keepends=True)[:-4]))
    status, _, errors = command("eval", "--model_dir", copy_of_trained, "--task", "toy")
    assert (status, f"{config} is cut short" in errors) == (2, True), errors


def test_a_cut_log_is_called_cut(command, tmp_path):
    log, line = tmp_path / "metrics.jsonl", '{"step": 1, "loss": 2.5}\n'
    log.write_text(line[:12])
    status, _, errors = command("report", "--model_dir", tmp_path)
    assert (status, f"{log} is cut short or damaged" in errors) == (2, True)
    log.write_text(line + line[:12])
    status, _, errors = command("report", "--model_dir", tmp_path)
    assert (status, "1 line cut short or damaged, from line 2" in errors) == (0, True)


def test_an_index_without_its_map_is_called_damaged(command, data, tmp_path):
    folder = write_folder(tmp_path / "theirs", data, KINDS["t5"], random_tensors(KINDS["t5"]))
    (folder / "model.safetensors.index.json").write_text("{}")
    status, _, errors = command("import", folder, "--model_dir", tmp_path / "run")
    assert (status, "index.json is damaged: it lacks weight_map" in errors) == (2, True)


needs_a_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@needs_a_full_device
@pytest.mark.parametrize("file", ["train.csv", "-"])
def test_a_full_temporary_folder_is_named(file, command, copy_of_trained, data, monkeypatch):
    folder = tempfile.gettempdir()
    for name in ("TemporaryFile", "NamedTemporaryFile"):
        monkeypatch.setattr(tempfile, name, lambda: open("/dev/full", "wb"))  # noqa: SIM115
    monkeypatch.chdir(data)
    with open("train.csv") as source:
        monkeypatch.setattr(sys, "stdin", source)
        arguments = ("--model_dir", copy_of_trained, "--data", file, "--steps", 401)
        status, _, errors = command("train", *arguments)
    assert status == 2
    assert f"The temporary folder {folder} cannot hold" in errors
    assert "No space left on device. Make room there, or set TMPDIR" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("data test.csv >&-", 2, "Standard output is closed"),
        ("predict --model_dir none --input_file test.csv >&-", 2, "Standard output is closed"),
        ("data - <&-", 2, "standard input, which is closed"),
        ("data missing.csv 2>&-", 2, ""),
        ("vocabulary --data train.csv --output_file {new} >&-", 0, "Wrote"),
        pytest.param(
            "data test.csv >/dev/full",
            1,
            "Standard output cannot be written: No space left",
            marks=needs_a_full_device,
        ),
    ],
)
def test_a_closed_or_full_stream_is_named(arguments, status, message, data, tmp_path):
    line = f"'{sys.executable}' -m mtf_model {arguments.format(new=tmp_path / 'new.model')}"
    result = subprocess.run(line, shell=True, cwd=data, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "Exception ignored" not in result.stderr

"""That a model from elsewhere is data: it runs nothing, and touches no file outside its folder."""

import json
import os
import shutil
import sys

import gin
import huggingface_hub.constants
import pytest
import toy
from t5_folders import KINDS, SIZES, random_tensors, write_folder

from mtf_model import MtfModel, UsageError

PRIVATE = "a private line"


@pytest.fixture
def outside(tmp_path):
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "private.gin").write_text(f"{PRIVATE}\n")
    return folder


@pytest.fixture
def theirs(data, tmp_path):
    return write_folder(tmp_path / "theirs", data, KINDS["t5"], random_tensors(KINDS["t5"]))


def add_to_config(directory, *lines):
    with open(directory / "operative_config.gin", "a") as config:
        config.writelines(f"{line}\n" for line in lines)


@pytest.mark.parametrize(
    "binding",
    [
        "encoder/Unitransformer.z_loss = @save_scores()",
        "encoder/Unitransformer.z_loss = %hidden\nhidden = [{'a': @scoped/save_scores()}]",
        "encoder/Unitransformer.z_loss = @a/singleton()\na/singleton.constructor = @save_scores",
        "encoder/make_layer_stack.layers = [@save_scores]",
        "run.sequence_length = @save_scores()",
        "encoder/Unitransformer.z_loss = @make_text_line_dataset()",
        "encoder/Unitransformer.z_loss = @mesh_train_dataset_fn()",
    ],
)
def test_a_config_calls_only_what_describes_a_model(binding, copy_of_trained, outside):
    add_to_config(
        copy_of_trained,
        binding,
        "save_scores.results = [{'scores': 1.0, 'targets': 'x'}]",
        "save_scores.vocabulary = None",
        f"save_scores.scores_filename = '{outside}/written'",
    )
    with pytest.raises(UsageError, match=r"operative_config.gin refers to @\S+, which is no part"):
        MtfModel(copy_of_trained).eval("toy")
    assert os.listdir(outside) == ["private.gin"]


def test_a_config_calls_what_the_user_has_registered(copy_of_trained):
    calls = []

    @gin.configurable(module="of_the_user")
    def chosen_z_loss(size):
        calls.append(size)
        return size

    binding = "encoder/Unitransformer.z_loss = @chosen_z_loss()"
    add_to_config(copy_of_trained, binding, "chosen_z_loss.size = 0.25")
    assert MtfModel(copy_of_trained).generate("red cat") == "rot katze"
    assert set(calls) == {0.25}


def test_a_config_imports_only_what_describes_a_model(copy_of_trained):
    modules = ["mesh_tensorflow.test_utils", "mesh_tensorflow.transformer.memory_layers"]
    add_to_config(copy_of_trained, *(f"import {module}" for module in modules))
    MtfModel(copy_of_trained)
    assert [module in sys.modules for module in modules] == [False, True]


@pytest.mark.parametrize("name", ["{outside}/private.gin", "../outside/private", "private", "link"])
def test_a_config_includes_no_file_from_outside(name, copy_of_trained, outside, monkeypatch):
    monkeypatch.chdir(outside)
    (copy_of_trained / "link.gin").symlink_to(outside / "private.gin")
    add_to_config(copy_of_trained, f"include '{name.format(outside=outside)}'")
    with pytest.raises(UsageError, match=r"may include only|is a symbolic link") as refusal:
        MtfModel(copy_of_trained)
    assert PRIVATE not in str(refusal.value)


def test_a_config_includes_presets_and_its_own_files(copy_of_trained):
    (copy_of_trained / "operative_config.gin").rename(copy_of_trained / "rest.gin")
    add_to_config(copy_of_trained, "include 't5.1.0.tiny.gin'", "include 'rest.gin'")
    assert MtfModel(copy_of_trained).generate("red cat") == "rot katze"


def test_no_file_of_a_model_is_read_through_a_link_that_leaves_it(
    copy_of_trained, theirs, outside, tmp_path
):
    unread = ("events.", "metrics.jsonl", "model.ckpt-400.json")
    paths = [*copy_of_trained.glob("*.*"), copy_of_trained / "checkpoint", *theirs.iterdir()]
    paths = [path for path in paths if not path.name.startswith(unread)]
    assert len(paths) == 11
    for path in paths:
        path.symlink_to(path.rename(outside / path.name))
        with pytest.raises(UsageError, match=f"{path} is a symbolic link to {outside}"):
            MtfModel(tmp_path / "new").import_pretrained(path.parent)
        (outside / path.name).replace(path)


WRITTEN = {
    "metrics.jsonl": "train --task toy --steps 401",
    "checkpoint": "train --task toy --steps 401",
    "model.ckpt-401.json": "train --task toy --steps 401",
    "plugins/profile": "train --task toy --steps 401 --profile",
    "damaged": "train --task toy --steps 401",
    "validation_eval": "eval --task toy",
    "validation_eval/toy_targets": "eval --task toy",
    "huggingface-400": "export --format huggingface",
    "report.png": "report",
}


@pytest.mark.parametrize(("name", "arguments"), WRITTEN.items(), ids=WRITTEN)
def test_nothing_is_written_through_a_link(name, arguments, command, copy_of_trained, tmp_path):
    link, target = copy_of_trained / name, tmp_path / "elsewhere" / "target"
    target.parent.mkdir()
    if name in ("plugins/profile", "damaged", "validation_eval", "huggingface-400"):
        target.mkdir()
    else:
        target.write_text(PRIVATE)
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    before = toy.snapshot(target.parent)

    status, output, errors = command(*arguments.split(), "--model_dir", copy_of_trained)
    assert toy.snapshot(target.parent) == before
    assert f"{link} is a symbolic link" in errors
    # An evaluation is worth having without its files.
    assert (status, "accuracy" in output) == ((0, True) if "eval" in name else (2, False))


def test_an_estimator_follows_no_path_in_the_checkpoint_file(trained, data, tmp_path):
    toy.model(tmp_path, data, runtime="estimator").train("toy", 1)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path.parent}/other"\n')
    for file in trained().glob("model.ckpt-400.*"):
        shutil.copy(file, tmp_path.parent / file.name.replace("model.ckpt-400", "other"))
    toy.model(tmp_path, data, runtime="estimator").train("toy", 2)
    assert toy.logged(tmp_path, "step") == [1, 2]


@pytest.mark.parametrize("start", ["../outside/", "{outside}/"])
def test_an_index_names_no_file_outside_its_folder(start, theirs, outside, tmp_path):
    index = theirs / "model.safetensors.index.json"
    for shard in theirs.glob("model-*"):
        shard.rename(outside / shard.name)
    index.write_text(index.read_text().replace("model-", f"{start.format(outside=outside)}model-"))
    with pytest.raises(UsageError, match="which is outside it"):
        MtfModel(tmp_path / "run").import_pretrained(theirs)


def cache_as_the_hub_does(folder, cache, name):
    """Returns a snapshot of links to a model's blobs, of which some are links to shared ones."""
    model = cache / f"models--{name.replace('/', '--')}"
    for part in (model / "blobs", model / "refs", model / "snapshots" / "rev", cache / "blobs"):
        part.mkdir(parents=True, exist_ok=True)
    (model / "refs" / "main").write_text("rev")
    for number, file in enumerate(folder.glob("*")):
        blob = model / "blobs" / str(number)
        if number % 2:
            blob.symlink_to(shutil.copy(file, cache / "blobs"))
        else:
            shutil.copy(file, blob)
        (model / "snapshots" / "rev" / file.name).symlink_to(f"../../blobs/{number}")
    return model / "snapshots" / "rev"


def test_the_hubs_cache_opens_and_is_not_written(command, trained, theirs, tmp_path):
    ours = cache_as_the_hub_does(trained(), tmp_path / "cache", "someone/ours")
    assert MtfModel(ours).generate("red cat") == "rot katze"
    before = toy.snapshot(tmp_path / "cache")
    assert command("train", "--model_dir", ours, "--task", "toy", "--steps", 401)[0] == 2
    assert toy.snapshot(tmp_path / "cache") == before

    snapshot = cache_as_the_hub_does(theirs, tmp_path / "cache", "someone/theirs")
    assert command("import", snapshot, "--model_dir", tmp_path / "run")[0] == 0


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands for the Hub's client. It serves `hub.folder`, and notes each request's patterns."""

    def hub(name, allow_patterns):
        hub.requests.append(allow_patterns)
        return hub.folder

    hub.requests = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    return hub


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("whisper", {"model_type": "whisper"}, "has model_type 'whisper'"),
        ("gelu", {"feed_forward_proj": "gelu"}, "activation 'gelu'"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(
    name, config, message, hub, tmp_path
):
    hub.folder = tmp_path
    (tmp_path / "config.json").write_text(json.dumps({**SIZES, **config}))
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path / "run").import_pretrained(f"someone/{name}")
    assert set().union(*hub.requests) == {"config.json", "adapter_config.json"}


def test_only_import_asks_the_hub_about_a_model_in_the_cache(hub, trained, tmp_path):
    MtfModel(trained()).export(tmp_path / "exported", format="huggingface")
    hub.folder = cache_as_the_hub_does(tmp_path / "exported", tmp_path / "cache", "someone/cached")
    model = MtfModel(tmp_path / "run")
    assert model.plan(pretrained="someone/cached")
    assert hub.requests == []
    model.import_pretrained("someone/cached")
    assert "model.safetensors" in hub.requests[-1]

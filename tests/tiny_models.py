"""The tiny Hugging Face folders in fixtures/, and what transformers recorded for each."""

import json
import pathlib
import shutil
import subprocess

import safetensors.numpy
import toy

from mtf_model import MtfModel

SPLIT = {"mesh_shape": "model:2"}
ESTIMATOR = {"runtime": "estimator"}
FLASH = {"layers": {"attention": "flash", "attention_block": 4}}
SAVING = {"layers": {"recompute": "full", "chunked_feed_forward": True, "feed_forward_chunk": 8}}
_SCRIPTS = {
    "decoders": "decoder_references.py",
    "encoder_decoders": "encoder_decoder_references.py",
}


def folder_of(kind):
    return next(path for group in _SCRIPTS if (path := toy.FIXTURES / group / kind).is_dir())


def read(path):
    return json.loads(pathlib.Path(path).read_text())


def expected_of(kind):
    return read(folder_of(kind) / "expected.json")


def tensors_in(folder, name="model.safetensors"):
    return safetensors.numpy.load_file(pathlib.Path(folder, name))


def changed(kind, folder, file="config.json", **fields):
    """Returns a copy of a kind's folder, with other fields in one of its files."""
    copy = shutil.copytree(folder_of(kind), folder / "changed")
    (copy / file).write_text(json.dumps({**read(copy / file), **fields}))
    return copy


def cases(kinds, in_ci, settings):
    """Pairs each kind with each of the settings. Those not listed for CI need --long."""
    return [
        (kind, options) if (kind, options) in in_ci else toy.long(kind, options)
        for kind in kinds
        for options in settings
        if (kind, options) != ("gemma2", FLASH)  # Its cap on attention's logits needs them all.
    ]


def named(value):
    return value if isinstance(value, str) else json.dumps(value)


def importer(tmp_path_factory):
    """Returns a function that gives each kind's model directory, and imports it only once."""
    directories = {}

    def directory_of(kind):
        if kind not in directories:
            directories[kind] = tmp_path_factory.mktemp(kind)
            MtfModel(directories[kind]).import_pretrained(folder_of(kind))
        return directories[kind]

    return directory_of


def in_transformers(python, folder, kind, **changes):
    """Returns what transformers makes of any folder, for the texts recorded for a kind."""
    asked = ("texts", "prompts", "inputs", "targets", "steps")
    request = {k: v for k, v in expected_of(kind).items() if k in asked} | changes
    script = toy.ROOT / "scripts/fixtures" / _SCRIPTS[folder_of(kind).parent.name]
    command = [python, script, "run", folder]
    return json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))

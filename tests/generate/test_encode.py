"""`encode` pools the encoder's states, and an encoder with no decoder imports for it."""

import json
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import toy
from tiny_models import changed, expected_of, folder_of, read, tensors_in

from mtf_model import MtfModel, UsageError

TEXTS = expected_of("t5")["inputs"]
IN_TRANSFORMERS = """
import json, sys, torch, transformers
source, copy, texts = json.loads(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
model = transformers.AutoModelForTextEncoding.from_pretrained(source)
model.save_pretrained(copy), tokenizer.save_pretrained(copy)
states = (model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state for text in texts)
print(json.dumps([each[0].mean(0).tolist() for each in states]))
"""


@pytest.fixture(scope="module")
def whole():
    return MtfModel.from_pretrained(folder_of("t5"))


def test_pooling_covers_each_texts_own_tokens(whole):
    states = whole.encode(TEXTS)
    for pooling, expected in {
        "mean": [each.sum(0) / len(each) for each in states],
        "max": [each.max(0) for each in states],
        "first": [each[0] for each in states],
        "last": [each[-1] for each in states],
    }.items():
        np.testing.assert_allclose(whole.encode(TEXTS, pooling=pooling), expected, 0, 1e-6)
    unit = whole.encode(TEXTS[1], pooling="last", normalize=True)
    np.testing.assert_allclose(unit * np.linalg.norm(states[1][-1]), states[1][-1], 0, 1e-5)
    with pytest.raises(UsageError, match="pooling='sum' is unknown"):
        whole.encode(TEXTS, pooling="sum")
    with pytest.raises(UsageError, match="Add pooling"):
        whole.encode(TEXTS, normalize=True)


def test_an_encoder_alone_encodes_and_exports_and_does_nothing_else(whole, data, tmp_path):
    folder = changed("t5", tmp_path, architectures=["T5EncoderModel"], is_encoder_decoder=False)
    tensors = {n: v for n, v in tensors_in(folder).items() if not n.startswith("decoder.")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    MtfModel(tmp_path / "run").import_pretrained(folder)
    model = MtfModel(tmp_path / "run")
    ours, expected = (each.encode(TEXTS, pooling="mean") for each in (model, whole))
    np.testing.assert_allclose(ours, expected, 0, 1e-6)
    model.export(tmp_path / "export", format="huggingface")
    toy.assert_close(tensors_in(tmp_path / "export"), tensors, 0)
    assert read(tmp_path / "export/config.json")["architectures"] == ["T5EncoderModel"]
    for call in (
        lambda: model.generate(TEXTS),
        lambda: model.score(TEXTS, TEXTS),
        lambda: MtfModel(tmp_path / "tuned").finetune("toy", 1, folder),
    ):
        with pytest.raises(UsageError, match="an encoder with no decoder"):
            call()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["t5", "umt5", "codet5"])
def test_an_encoder_that_transformers_saved_gives_its_embeddings(kind, tmp_path, torch_python):
    texts = expected_of(kind)["inputs"]
    request = json.dumps([str(folder_of(kind)), str(tmp_path), texts])
    theirs = json.loads(subprocess.check_output([torch_python, "-c", IN_TRANSFORMERS, request]))
    ours = MtfModel.from_pretrained(tmp_path, mesh_shape="model:2").encode(texts, pooling="mean")
    np.testing.assert_allclose(ours, theirs, 0, 1e-4)

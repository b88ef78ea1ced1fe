"""SavedModels and Hugging Face folders."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import toy

from mtf_model import MtfModel, UsageError

SERVE = """
import json, sys
import tensorflow as tf
ids, text, scores, inputs, targets, input_ids = json.loads(sys.argv[1])
results = [tf.saved_model.load(ids)]
answers = [results[-1].signatures["serving_default"](inputs=tf.constant(input_ids))["outputs"]]
assert "tensorflow_text" not in sys.modules
import tensorflow_text
results += [tf.saved_model.load(text), tf.saved_model.load(scores)]
texts = results[1].signatures["serving_default"](inputs=tf.constant(inputs))["outputs"]
pair = {"inputs": tf.constant(inputs), "targets": tf.constant(targets)}
answers.append(results[2].signatures["serving_default"](**pair)["scores"])
assert not {"mtf_model", "mesh_tensorflow", "seqio"} & set(sys.modules)
texts = [text.decode() for text in texts.numpy()]
print(json.dumps([texts, *(answer.numpy().tolist() for answer in answers)]))
"""


def test_saved_models_answer_alike_with_tensorflow_alone(trained, data, tmp_path, command):
    model, inputs, targets = (
        MtfModel(trained(), mesh_shape="batch:2"),
        toy.INPUTS[:3],
        toy.TARGETS[:3],
    )
    _, ids, _ = command(
        "export",
        "--model_dir",
        trained(),
        "--export_dir",
        tmp_path / "ids",
        "--format",
        "saved_model_ids",
    )
    paths = [
        ids.strip(),
        model.export(tmp_path / "text"),
        model.export(tmp_path / "scores", eval_with_score=True),
    ]
    tokenizer = sentencepiece.SentencePieceProcessor(str(data / "words.model"))
    input_ids = [[*tokenizer.encode(text), 1, 0, 0][:4] for text in inputs]
    request = json.dumps([*paths, inputs, targets, input_ids])
    served = subprocess.run(
        [sys.executable, "-c", SERVE, request], stdout=subprocess.PIPE, check=True
    )
    texts, output_ids, scores = json.loads(served.stdout)

    whole = MtfModel(trained(), batch_size=24)
    assert texts == tokenizer.decode(output_ids) == whole.generate(toy.INPUTS)[:3]
    np.testing.assert_allclose(scores, whole.score(toy.INPUTS, toy.TARGETS)[0][:3], 0, 1e-4)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_import_then_export_gives_back_every_tensor(name, tmp_path):
    import huggingface_hub

    model = MtfModel(tmp_path / "run")
    model.import_pretrained(name)
    folder = model.export(tmp_path / "out", format="huggingface")
    theirs = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    theirs.pop("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", None)
    ours = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(
        ours[key].tobytes() == theirs[key].tobytes() and ours[key].shape == theirs[key].shape
        for key in theirs
    )
    MtfModel(tmp_path / "again").import_pretrained(folder)
    assert (tmp_path / "again" / "operative_config.gin").read_text() == (
        tmp_path / "run" / "operative_config.gin"
    ).read_text()


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        (
            "SelfAttention.fold_scaling_into_initializer = False",
            "fold_scaling_into_initializer = False",
        ),
        ("DenseReluDense.use_bias = True", "differs in the variable"),
    ],
)
def test_a_model_that_is_not_a_standard_t5_is_not_exported_as_one(binding, message, data, tmp_path):
    model = toy.model(tmp_path, data, [binding])
    model.train("toy", 0)
    with pytest.raises(UsageError, match=message):
        model.export(format="huggingface")


IN_TRANSFORMERS = """
import json, sys, torch, transformers
folder, inputs, targets = json.loads(sys.argv[1])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
def score(a, b):
    loss = model(input_ids=torch.tensor([a]), labels=torch.tensor([b])).loss
    return -loss.item() * len(b)
print(json.dumps([score(a, b) for a, b in zip(inputs, targets)]))
"""


@pytest.mark.skipif(
    "TORCH_PYTHON" not in os.environ, reason="set TORCH_PYTHON to a Python with torch"
)
@pytest.mark.parametrize("preset", ["t5.1.0.tiny", "t5.1.1.tiny"])
def test_transformers_scores_an_export_alike(preset, data, tmp_path):
    model = toy.model(tmp_path, data, gin_file=preset)
    model.train("toy", 0)
    encode = sentencepiece.SentencePieceProcessor(str(data / "words.model"), add_eos=True).encode
    request = json.dumps(
        [model.export(format="huggingface"), encode(toy.INPUTS), encode(toy.TARGETS)]
    )
    theirs = subprocess.run(
        [os.environ["TORCH_PYTHON"], "-c", IN_TRANSFORMERS, request],
        stdout=subprocess.PIPE,
        check=True,
    )
    np.testing.assert_allclose(
        json.loads(theirs.stdout), model.score(toy.INPUTS, toy.TARGETS)[0], 0, 1e-3
    )

"""SavedModels and Hugging Face folders."""

import io
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.convert import programs
from mtf_model.tokenizers.sentencepiece_export import for_transformers
from mtf_model.tokenizers.vocabularies import open_vocabulary

TEXTS = ("The quick, brown fox.", "red  cat\tand \uff44og\u2026", "Gr\u00fc\u00dfe \u732b 12")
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
    about = json.loads(pathlib.Path(paths[0], "assets.extra/vocabulary.json").read_text())
    kept = f"{paths[0]}/assets.extra/{about['inputs']['file']}"
    tokenizer = sentencepiece.SentencePieceProcessor(kept)
    input_ids = [[*tokenizer.encode(text), 1, 0, 0][:4] for text in inputs]
    request = json.dumps([*paths, inputs, targets, input_ids])
    served = subprocess.run(
        [sys.executable, "-c", SERVE, request], stdout=subprocess.PIPE, check=True
    )
    texts, output_ids, scores = json.loads(served.stdout)

    whole = MtfModel(trained(), batch_size=24)
    assert texts == tokenizer.decode(output_ids) == whole.generate(toy.INPUTS)[:3]
    np.testing.assert_allclose(scores, whole.score(toy.INPUTS, toy.TARGETS)[0][:3], 0, 1e-4)


@pytest.mark.long
def test_a_saved_model_takes_texts_in_a_vocabulary_of_bytes(data, tmp_path):
    model = toy.model(tmp_path, data, vocabulary="bytes")
    model.train("toy", 0)
    inputs, targets = ["red", "blue cat"], ["rot", "blau"]
    served = toy.tf.saved_model.load(model.export(eval_with_score=True))
    pair = {"inputs": toy.tf.constant(inputs), "targets": toy.tf.constant(targets)}
    scores = served.signatures["serving_default"](**pair)["scores"]
    np.testing.assert_allclose(scores, model.score(inputs, targets)[0], 0, 1e-4)
    served = toy.tf.saved_model.load(model.export())
    outputs = served.signatures["serving_default"](inputs=pair["inputs"])["outputs"]
    assert [text.decode(errors="ignore") for text in outputs.numpy()] == model.generate(inputs)


@pytest.mark.parametrize("name", ["google-t5/t5-small", toy.long("google/flan-t5-small")])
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
    # Both have T5's vocabulary. Flan's own file adds a stray space token before each sentinel.
    published = tokenizers.Tokenizer.from_file(
        huggingface_hub.hf_hub_download("google-t5/t5-small", "tokenizer.json")
    )
    exported = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for text in (*TEXTS, "The <extra_id_0> walks in <extra_id_99>."):
        assert exported.encode(text).ids == published.encode(text).ids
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


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["unigram", "bpe", "word", "char"])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_tokenizer_json_gives_the_ids_of_sentencepiece(kind, byte_fallback, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*toy.INPUTS, *toy.TARGETS, TEXTS[0]]),
        model_writer=trained,
        model_type=kind,
        vocab_size=50 + 256 * byte_fallback,
        hard_vocab_limit=False,
        byte_fallback=byte_fallback,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (tmp_path / "pieces.model").write_bytes(trained.getvalue())
    files = for_transformers(open_vocabulary(tmp_path / "pieces.model").targets, 8)
    exported = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue(), add_eos=True)
    # Only `tokenizers` gives each of several unknown words in a row a token of its own.
    for text in (*toy.TARGETS, *TEXTS[: 1 if kind == "word" else None]):
        ids = original.encode(text)
        assert exported.encode(text).ids == ids
        if original.unk_id() not in ids:
            assert exported.decode(ids) == original.decode(ids)


def test_gpt2s_tokenizer_goes_with_an_export_in_the_models_own_ids():
    vocabularies = open_vocabulary("distilbert/distilgpt2")
    files = programs.in_the_models_ids(vocabularies)
    exported = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    for text in (*TEXTS, '!"<|endoftext|>'):
        assert exported.encode(text).ids == vocabularies.inputs.encode(text)
    assert exported.encode('!"<|endoftext|>').ids[-1] == 1


@pytest.mark.quick
def test_an_export_tells_transformers_how_long_an_output_may_be(untrained, tmp_path):
    folder = MtfModel(untrained, sequence_length=40).export(tmp_path / "out", format="huggingface")
    assert json.loads(pathlib.Path(folder, "generation_config.json").read_text()) == {
        "decoder_start_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 0,
        "max_length": 41,
    }

"""`add_tokens`: the new tokens are whole, and all that the model knew stays with its old ones."""

import numpy as np
import pytest
import tokenizers
import toy
from tiny_models import folder_of, in_transformers, read, tensors_in

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.tokenizers.added_tokens import with_tokens
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import open_vocabulary

TOKENS = ["{", "}", "<", "\n"]


def rows_by_token(folder, name):
    tokens = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").get_vocab()
    table = tensors_in(folder)[name]
    table = table[0] if name == "final_logits_bias" else table
    return {token: table[number] for token, number in tokens.items()}


@pytest.mark.quick
def test_t5_can_write_json_and_line_breaks():
    before = open_vocabulary("google-t5/t5-small", 32128)
    old, new = Tokenizer(before), Tokenizer(with_tokens(before, TOKENS))
    text = 'if a < b {\n"key": {"x": 1}}\nend'
    assert old.decode(old.encode(None, text)["targets"]) != text
    assert new.decode(new.encode(None, text)["targets"]) == text
    plain = "Nothing changes in a text without them."
    assert new.encode(plain, None)["inputs"].tolist() == old.encode(plain, None)["inputs"].tolist()
    assert new.encode("well-<extra_id_0>", None)["inputs"].tolist()[-2:] == [32103, 1]


@pytest.mark.parametrize(
    ("kind", "tables"),
    [
        ("umt5", ["shared.weight", "lm_head.weight"]),
        ("t5_added", ["shared.weight"]),
        ("bart", ["model.shared.weight", "final_logits_bias"]),
        ("t5gemma", ["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"]),
        ("llama", ["model.embed_tokens.weight", "lm_head.weight"]),
    ],
)
def test_old_tokens_keep_their_rows_and_new_ones_get_the_mean(kind, tables, command, tmp_path):
    # These are more than a table that is padded to 128 rows has room for.
    added = ["\n", "a", *(f"#{n}#" for n in range(100))]
    flags = ["--model_dir", tmp_path / "run", "--add_tokens", *added]
    status, _, errors = command("import", folder_of(kind), *flags)
    assert status == 0
    assert "gains 101 tokens" in errors
    export = MtfModel(tmp_path / "run").export(tmp_path / "out", format="huggingface")
    for name in tables:
        old, new = (rows_by_token(folder, name) for folder in (folder_of(kind), export))
        assert new.keys() == {*old, *added}
        np.testing.assert_equal({token: new[token] for token in old}, old)
        # A T5 that keeps its ids has its padding at id 0, which is no token.
        rows = [row for token, row in old.items() if (kind, token) != ("umt5", "<pad>")]
        np.testing.assert_allclose(new["\n"], np.mean(rows, 0), 0, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["t5", "codet5", "bart", "llama"])
def test_transformers_reads_the_new_tokens(kind, torch_python, tmp_path):
    model = MtfModel(tmp_path / "run", add_tokens=TOKENS, sequence_length=32)
    model.import_pretrained(folder_of(kind))
    texts = ["a {b}\nc <d", "x{ y }"]
    inputs = None if kind == "llama" else texts[::-1]
    asked = {"texts": texts} if kind == "llama" else {"inputs": inputs, "targets": texts}
    found = in_transformers(torch_python, model.export(format="huggingface"), kind, **asked)
    np.testing.assert_allclose(model.score(inputs, texts)[0], found["scores"], 0, 1e-4)


@pytest.mark.long
def test_a_run_learns_a_new_token_and_resumes(data, tmp_path):
    rows = [(word, f"{{{other}}}") for word, other in toy.WORDS.items()]
    task = toy.task(tmp_path, rows)
    options = {"add_tokens": ["{", "}"], "learning_rate": 0.03, "batch_size": 8}
    start = toy.model(tmp_path / "start", data, vocabulary=folder_of("t5"))
    start.train(task, 0)
    for steps in (100, 200):
        MtfModel(tmp_path / "run", **options).finetune(task, steps, tmp_path / "start")
    inputs, targets = map(list, zip(*rows, strict=True))
    assert MtfModel(tmp_path / "run").generate(inputs) == targets


def test_a_run_starts_with_them_and_opens_again(untrained, tmp_path):
    for _ in range(2):
        MtfModel(tmp_path, add_tokens=["{"]).finetune("toy", 0, untrained)
    before, after = (toy.weights(each)["shared/embedding"] for each in (untrained, tmp_path))
    size = 3 + 2 * len(toy.WORDS)
    np.testing.assert_array_equal(after[:size], before[:size])
    np.testing.assert_allclose(after[size], before[1:size].mean(0), 0, 1e-6)


@pytest.mark.long
def test_adapters_are_merged_and_their_base_is_no_longer_named(data, tmp_path):
    task, options = toy.task(tmp_path, toy.TEST), {"sequence_length": 32, "batch_size": 2}
    first = MtfModel(tmp_path / "first", lora_rank=2, learning_rate=0.1, **options)
    first.finetune(task, 2, folder_of("t5"))
    grown = MtfModel(tmp_path / "grown", lora_rank=2, add_tokens=["{"], **options)
    grown.finetune(task, 0, tmp_path / "first")
    before, after = (each.export(format="huggingface") for each in (first, grown))
    old, new = (rows_by_token(each, "shared.weight") for each in (before, after))
    np.testing.assert_equal({token: new[token] for token in old}, old)
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    np.testing.assert_array_equal(tensors_in(after)[name], tensors_in(before)[name])
    assert not read(f"{grown.export(format='peft')}/adapter_config.json")["base_model_name_or_path"]


@pytest.mark.long
def test_a_new_model_starts_with_them(data, tmp_path):
    for _ in range(2):
        toy.model(tmp_path, data, add_tokens=["{"]).train("toy", 0)
    assert b"{" in (tmp_path / "spiece.model").read_bytes()


def test_a_trained_directory_and_a_tasks_vocabulary_do_not_grow(untrained, data, tmp_path):
    model = MtfModel(untrained, add_tokens=["{"])
    for call in (lambda: model.generate(["red"]), lambda: model.train("toy", 1)):
        with pytest.raises(UsageError, match=r"lacks some of add_tokens=\['{'\]. Train or import"):
            call()
    task = register_task("fixed", train=data / "train.csv", vocabulary=data / "words.model")
    with pytest.raises(UsageError, match="The task 'fixed' has a fixed vocabulary"):
        MtfModel(tmp_path, add_tokens=["{"]).finetune(task, 1, untrained)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "tokens", "message"),
    [
        ("t5", "{", "must be a list of tokens"),
        ("t5", [""], "holds ''"),
        ("t5", ["\udcff"], "must be Unicode text"),
        ("t5", ["x" * 257], "limit of 256 characters"),
        ("t5", ["a b"], "cuts text at spaces"),
        ("byt5", ["<sep>"], "needs a SentencePiece vocabulary or a tokenizer.json"),
    ],
)
def test_tokens_that_cannot_be_added_are_refused(kind, tokens, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path, add_tokens=tokens).import_pretrained(folder_of(kind))


def test_a_marian_with_added_tokens_is_not_exported_with_one_tokenizer(tmp_path):
    model = MtfModel(tmp_path, add_tokens=["<sep>"])
    model.import_pretrained(folder_of("marian"))
    with pytest.raises(UsageError, match="cannot be written with added tokens"):
        model.export(format="huggingface")

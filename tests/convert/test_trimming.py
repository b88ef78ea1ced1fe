"""`trim_vocabulary` keeps a corpus's tokens and their weights, and can still spell any text."""

import io
import json
import pathlib
import random
import subprocess

import numpy as np
import pytest
import sentencepiece
import tokenizers
import toy
from tiny_models import expected_of, folder_of, in_transformers, read, tensors_in
from toy import long

from mtf_model import MtfModel, UsageError, register_task

_SYLLABLES = [first + second for first in "bdgklmnprstßж" for second in "aeiouyé"]
_CHOOSER = random.Random(0)
WORDS = ["".join(_CHOOSER.choices(_SYLLABLES, k=_CHOOSER.randint(1, 4))) for _ in range(300)]
TEXTS = [" ".join(_CHOOSER.choices(WORDS, k=5)) for _ in range(400)]
CORPUS = [(" ".join(_CHOOSER.choices(WORDS[:12], k=4)), word) for word in WORDS[:12]]
SIZE = 600

IN_TRANSFORMERS = """
import json, sys, torch, transformers
folder, pairs = json.loads(sys.argv[1])
tokenizer, scores = transformers.AutoTokenizer.from_pretrained(folder), []
is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
model = kind.from_pretrained(folder)
for text, answer in pairs:
    labels = tokenizer(answer).input_ids
    ids = tokenizer(text).input_ids if is_t5 else [model.config.bos_token_id, *labels]
    loss = model(torch.tensor([ids]), labels=torch.tensor([labels if is_t5 else ids])).loss
    scores.append(-loss.item() * len(labels))
print(json.dumps(scores))
"""


def write_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        vocab_size=SIZE,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        user_defined_symbols=["<2de>"],
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, **options},
    )
    (folder / "pieces.model").write_bytes(model.getvalue())
    return folder / "pieces.model"


def write_json(folder, kind):
    """Writes a tokenizer whose special tokens come last, so that trimming renumbers them."""
    if kind == "bpe":
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(TEXTS, SIZE, show_progress=False)
    else:
        tokenizer = tokenizers.SentencePieceUnigramTokenizer()
        tokenizer.train_from_iterator(TEXTS, SIZE, False, ["<unk>"], unk_token="<unk>")
    tokenizer.add_special_tokens(["<start>", "<stop>", "<end>"])
    start, stop, end = map(tokenizer.token_to_id, ("<start>", "<stop>", "<end>"))
    tokenizer.save(str(folder / "tokenizer.json"))
    rare = tokenizer.encode(WORDS[-1]).ids
    generation = {"bos_token_id": start, "eos_token_id": [end, stop], "bad_words_ids": [rare * 2]}
    added = {n: {"content": tokenizer.id_to_token(n), "special": True} for n in (start, stop, end)}
    config = {"eos_token": "<end>", "added_tokens_decoder": added}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


VOCABULARIES = {
    "unigram": write_sentencepiece,
    "bpe": lambda folder: write_sentencepiece(folder, model_type="bpe"),
    "bpe-bytes": lambda folder: write_sentencepiece(folder, model_type="bpe", byte_fallback=True),
    "json-bpe": lambda folder: write_json(folder, "bpe"),
    "json-unigram": lambda folder: write_json(folder, "unigram"),
}


@pytest.fixture
def corpus(tmp_path):
    return toy.write_csv(tmp_path / "corpus.csv", CORPUS)


def whole_model(kind, folder, corpus, **options):
    """Returns a Hugging Face folder: a GPT-2 for a tokenizer.json, and else an untied T5."""
    (folder / "vocabulary").mkdir()
    vocabulary = VOCABULARIES[kind](folder / "vocabulary")
    is_json = kind.startswith("json")
    bindings, preset = ([], "t5.1.1.tiny")
    if is_json:
        size = tokenizers.Tokenizer.from_file(str(vocabulary / "tokenizer.json")).get_vocab_size()
        layers = {"init_stddev": 0.3, "start_token": size - 1, "end_tokens": (size,)}
        bindings, preset = [f"Layers.{n} = {v}" for n, v in layers.items()], "gpt2.tiny"
    options = {"gin_file": preset, "vocabulary": vocabulary, "sequence_length": 64, **options}
    model = toy.model(folder / "whole", folder, bindings, **options)
    model.train(register_task("corpus", train=corpus), 0)
    return pathlib.Path(model.export(folder / "before", format="huggingface"))


def tokenizer_in(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    "kind", ["unigram", "json-bpe", long("bpe"), long("bpe-bytes"), long("json-unigram")]
)
def test_the_corpus_keeps_its_tokens_and_each_token_its_weights(kind, corpus, tmp_path, command):
    before = whole_model(kind, tmp_path, corpus)
    run = tmp_path / "run"
    assert command("import", before, "--model_dir", run, "--trim_vocabulary", corpus)[0] == 0
    after = pathlib.Path(MtfModel(run).export(tmp_path / "after", format="huggingface"))
    old, new = tokenizer_in(before), tokenizer_in(after)
    assert new.get_vocab_size() <= 0.75 * old.get_vocab_size()
    for text in (text for row in CORPUS for text in row):
        assert new.encode(text).tokens == old.encode(text).tokens
    unseen = [*TEXTS, "ж<2de>ß", "\N{SNOWMAN} Z"]
    assert [new.decode(new.encode(t).ids) for t in unseen] == [
        old.decode(old.encode(t).ids) for t in unseen
    ]

    former = [old.token_to_id(new.id_to_token(n)) for n in range(new.get_vocab_size())]
    tables, tensors = {"shared.weight", "lm_head.weight"}, tensors_in(before)
    expected = {n: v[former] if n in tables or "wte" in n else v for n, v in tensors.items()}
    toy.assert_close(tensors_in(after), expected, 0)
    if kind.startswith("json"):
        ours, theirs = (read(each / "generation_config.json") for each in (after, before))
        for name in ("bos_token_id", "eos_token_id", "bad_words_ids"):
            assert np.take(former, ours[name]).tolist() == theirs[name]
        assert ours["bos_token_id"] == read(after / "config.json")["bos_token_id"] < SIZE / 1.3
        added = read(after / "tokenizer_config.json")["added_tokens_decoder"]
        assert all(new.id_to_token(int(n)) == token["content"] for n, token in added.items())


@pytest.mark.long
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_trimmed_model_trains_and_scores_as_in_transformers(kind, corpus, tmp_path, torch_python):
    before = whole_model(kind, tmp_path, corpus)
    MtfModel(tmp_path / "trimmed").import_pretrained(before, trim_vocabulary=corpus)
    options = {"batch_size": 2, "sequence_length": 64, "learning_rate": 0.01}
    model = MtfModel(tmp_path / "run", mesh_shape="model:2", log_every=1, **options)
    model.finetune(register_task("corpus", train=corpus), 8, tmp_path / "trimmed")
    first, *_, last = filter(None, toy.logged(tmp_path / "run", "loss"))
    assert last < first
    pairs = [*CORPUS[:3], TEXTS[:2]]
    request = json.dumps([model.export(format="huggingface"), pairs])
    theirs = json.loads(subprocess.check_output([torch_python, "-c", IN_TRANSFORMERS, request]))
    inputs, targets = map(list, zip(*pairs, strict=True))
    ours, _ = model.score(None if kind.startswith("json") else inputs, targets)
    np.testing.assert_allclose(ours, theirs, 0, 1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", ["marian", "pile_t5", "nllb", "m2m100", "mbart", "mbart50", "pegasus"]
)
def test_a_family_with_its_own_ids_exports_after_trimming(kind, tmp_path, torch_python):
    expected = expected_of(kind)
    pairs = [("over", "z")]
    model = MtfModel(tmp_path / "run")
    model.import_pretrained(
        folder_of(kind), trim_vocabulary=toy.write_csv(tmp_path / "a.csv", pairs)
    )
    folder = pathlib.Path(model.export(tmp_path / "after", format="huggingface"))
    sizes = [sum(t.size for t in tensors_in(each).values()) for each in (folder, folder_of(kind))]
    assert sizes[0] < sizes[1]
    found = in_transformers(torch_python, folder, kind)
    ours, _ = model.score(expected["inputs"], expected["targets"])
    np.testing.assert_allclose(ours, found["scores"], 0, 1e-4)


@pytest.mark.long
def test_a_tuned_models_template_and_each_of_several_files_keep_their_tokens(corpus, tmp_path):
    before = whole_model("unigram", tmp_path, corpus)
    tuned = MtfModel(tmp_path / "tuned", sequence_length=64)
    tuned.finetune(register_task("t", train=corpus, template=f"{TEXTS[0]} {{inputs}}"), 1, before)
    (tmp_path / "more.txt").write_text(TEXTS[1])
    MtfModel(tmp_path / "run").import_pretrained(
        tmp_path / "tuned", trim_vocabulary=[corpus, tmp_path / "more.txt"]
    )
    old, new = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / name / "spiece.model"))
        for name in ("tuned", "run")
    )
    assert new.encode(TEXTS[:2], out_type=str) == old.encode(TEXTS[:2], out_type=str)
    assert new.encode(TEXTS[2:], out_type=str) != old.encode(TEXTS[2:], out_type=str)


def test_what_cannot_be_trimmed_is_refused(untrained, corpus, tmp_path, command):
    model = MtfModel(tmp_path / "run")
    for source, given, message in (
        (untrained, corpus, "has only whole words"),
        (folder_of("byt5"), corpus, "this model has neither"),
        (toy.FIXTURES / "format-3/model", corpus, "--lora_rank 0"),
        (untrained, [], "must be a data file"),
        (untrained, tmp_path / "missing.csv", "missing.csv"),
    ):
        with pytest.raises(UsageError, match=message):
            model.import_pretrained(source, trim_vocabulary=given)
    assert not (tmp_path / "run").exists()
    status, _, error = command("import", untrained, "--model_dir", tmp_path / "run", "--header")
    assert (status, "only with --trim_vocabulary" in error) == (2, True)


@pytest.mark.long
def test_ids_that_are_given_for_the_whole_vocabulary_are_refused(corpus, tmp_path):
    before = whole_model("json-bpe", tmp_path, corpus)
    model = MtfModel(tmp_path / "run", layers={"suppressed_tokens": [SIZE - 5]})
    with pytest.raises(UsageError, match=r"Layers\.suppressed_tokens"):
        model.import_pretrained(before, trim_vocabulary=corpus)

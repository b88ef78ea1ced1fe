"""A model reads all that it has positions for, and scores a longer text in overlapping windows."""

import json
import math
import random

import pytest
import toy
from tiny_models import changed, folder_of

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.io.messages import say_once

# The tiny decoders have this many positions, and BART has 40.
POSITIONS = 64


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(list(toy.WORDS), k=count))


def imported(kind, folder, **settings):
    MtfModel(folder, **settings).import_pretrained(folder_of(kind))
    return MtfModel(folder)


def tokens_scored(model, folder, inputs, targets):
    model.score(inputs and [inputs], [targets], scores_file=folder / "out")
    return int((folder / "out.lengths").read_text())


def as_an_earlier_release_wrote(folder, length):
    """Those wrote their default lengths in the config, with no mark that they were defaults."""
    with open(folder / "operative_config.gin", "a") as config:
        config.write(f"\nutils.run.sequence_length = {length}\n")
    record = json.loads((folder / "model.ckpt-0.json").read_text())
    record.pop("lengths_given", None)
    (folder / "model.ckpt-0.json").write_text(json.dumps(record))


def test_relative_positions_read_4096_tokens_unless_lengths_were_given(data, tmp_path):
    toy.model(tmp_path / "chosen", data, sequence_length=None).train("toy", 0)
    toy.model(tmp_path / "given", data).train("toy", 0)
    model = MtfModel(tmp_path / "chosen")
    assert [len(states) for states in model.encode([words(5000), words(3)])] == [4096, 4]
    assert tokens_scored(model, tmp_path, "red", words(600)) == 601
    assert len(MtfModel(tmp_path / "given").encode(words(600))) == toy.LENGTHS["inputs"]


@pytest.mark.parametrize(("length", "read"), [(512, 601), (100, 100)])
def test_an_earlier_releases_default_lengths_do_not_bind(length, read, data, tmp_path):
    toy.model(tmp_path / "source", data).train("toy", 0)
    MtfModel(tmp_path / "run").import_pretrained(tmp_path / "source")
    as_an_earlier_release_wrote(tmp_path / "run", length)
    assert len(MtfModel(tmp_path / "run").encode(words(600))) == read


@pytest.mark.parametrize("kind", ["gpt2", toy.long("llama")])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_prompt_may_take_more_than_half_of_the_context(kind, is_old, tmp_path, notices):
    model = imported(kind, tmp_path)
    if is_old:
        as_an_earlier_release_wrote(tmp_path, POSITIONS // 2)
    prompt, options = "z" * 50, {"max_new_tokens": 4, "return_scores": True}
    found = model.generate(prompt, **options)
    roomy = MtfModel(tmp_path, sequence_length={"inputs": 56, "targets": 8})
    assert found.score == pytest.approx(roomy.generate(prompt, **options).score, abs=1e-5)
    assert not any("cut" in line for line in notices)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_a_long_text_is_scored_in_windows_that_overlap_by_half(kind, tmp_path):
    model = imported(kind, tmp_path / "model")
    # The tokenizer merges none of these characters, so each is a token.
    text = "".join(random.Random(0).choices("zqjx", k=150))
    first = tokens_scored(model, tmp_path, None, text[:10]) - 10  # -1 with no start token.
    assert tokens_scored(model, tmp_path, None, text) == len(text) + first
    spans = [(32, 64, 96), (64, 96, 128), (86, 128, 150)]
    prompts, targets = zip(*[(text[a:b], text[b:c]) for a, b, c in spans], strict=True)
    (whole, start), _ = model.score(targets=[text, text[:POSITIONS]])
    assert whole == pytest.approx(start + sum(model.score(prompts, targets)[0]), abs=1e-3)


def test_a_length_beyond_the_table_of_positions_is_refused(tmp_path):
    imported("gpt2", tmp_path)
    with pytest.raises(UsageError, match=r"'targets': 65} is more than the 64 positions.*at most"):
        MtfModel(tmp_path, sequence_length=POSITIONS + 1).score(targets=["z"])


def test_eval_reports_the_perplexity_of_a_whole_text(tmp_path):
    model = imported("gpt2", tmp_path / "model")
    text = "".join(random.Random(0).choices("zqjx", k=150))
    (tmp_path / "text.txt").write_text(text)
    task = register_task("long_text", validation=tmp_path / "text.txt")
    metrics = model.eval(task)
    assert metrics["tokens"] == len(text) + 1  # With the token that ends it.
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_a_long_row_is_scored_without_whole_logits(tmp_path, notices):
    say_once.cache_clear()
    model = MtfModel.from_pretrained(changed("llama", tmp_path, max_position_embeddings=4096))
    text = "".join(random.Random(0).choices("zqjx", k=2100))
    (start,), _ = model.score(targets=[text[:2000]])
    assert not any("flash attention" in line for line in notices)
    (rest,), _ = model.score([text[:2000]], [text[2000:2040]])
    (whole,), _ = model.score(targets=[text])
    (end,), _ = model.score([text[:2040]], [text[2040:]])
    assert any("flash attention" in line for line in notices)
    assert whole == pytest.approx(start + rest + end, abs=1e-2)

"""Splitting inputs into sentences, and putting their outputs back together."""

import random

import openai
import pytest
import toy
from serving import served
from tiny_models import folder_of

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.generate.documents import SentenceSplitter

SENTENCES = ["The fox jumps.", "A lazy dog!", "Over a jay?", "Quick", "Red apple."]
LAYOUT = "  {} {}\n\n\t- {}\r\n# {}\n* * *\n{}\n"
DOCUMENT = LAYOUT.format(*SENTENCES)
SHORT = {"max_new_tokens": 5}


@pytest.fixture(scope="module")
def translator():
    return MtfModel.from_pretrained(folder_of("marian"))


@pytest.mark.parametrize(
    ("text", "language", "sentences"),
    [
        ("Dr. Lee paid $3.50. He left.", "en", ["Dr. Lee paid $3.50.", "He left."]),
        ('"Go home. Now." He went.', "en", ['"Go home.', 'Now."', "He went."]),
        ('"Why?" she asked. No one knew.', "en", ['"Why?" she asked.', "No one knew."]),
        ("Ms. Lee saw me. I ran. 'So?'", "en", ["Ms. Lee saw me.", "I ran.", "'So?'"]),
        ("It is 'done.' We go.", "en", ["It is 'done.'", "We go."]),
        ("Er kam am 3. Oktober. Gut.", "de", ["Er kam am 3. Oktober.", "Gut."]),
        ("你好。再见。", "zh", ["你好。", "再见。"]),
        ("A title\n1. One item\n2. Another", "en", ["A title", "One item", "Another"]),
        (f"It {'wraps ' * 9}and\n  ends. So.", "en", [f"It {'wraps ' * 9}and ends.", "So."]),
    ],
)
def test_sentences(text, language, sentences):
    assert SentenceSplitter().split(text, language).sentences == sentences


def test_each_sentence_gets_the_template_and_the_task_prefix():
    splitter = SentenceSplitter(["Note. Say {text} in {lang}."])
    found = splitter.split("Note. Say It rains. We stay. in French.").sentences
    assert found == ["Note. Say It rains. in French.", "Note. Say We stay. in French."]
    prefix = "translate English to German: "
    assert splitter.split(f"{prefix}Go. Stop.").sentences == [f"{prefix}Go.", f"{prefix}Stop."]


def test_a_model_that_copies_its_inputs_gives_back_any_document():
    parts = ["Word", "é😀", "no", "7", ". ", "! ", '"', "“", " ", "\t", "\n", "\n\n", "\r\n", "- "]
    for seed in range(500):
        text = "".join(random.Random(seed).choices(parts, k=seed % 14))
        document = SentenceSplitter().split(text)
        joined = document.joined(document.sentences)
        # Sentences that touch are set a space apart.
        assert joined.replace(" ", "") == text.replace(" ", ""), text
        indents = [
            [len(line) - len(line.lstrip()) for line in t.split("\n")] for t in (joined, text)
        ]
        assert indents[0] == indents[1], text


@pytest.mark.quick
def test_a_translator_splits_unasked_and_keeps_the_layout(translator):
    alone = translator.generate(SENTENCES, return_scores=True, **SHORT)
    expected = LAYOUT.format(*(each.text.strip() for each in alone))
    assert len({each.text for each in alone}) > 1
    found, blank = translator.generate([DOCUMENT, " \n"], return_scores=True, **SHORT)
    assert (found.text, blank.text) == (expected, " \n")
    assert found.score == pytest.approx(sum(each.score for each in alone), abs=1e-4)
    pieces = list(translator.generate(DOCUMENT, stream=True, **SHORT))
    assert "".join(pieces) == expected
    assert "\n" not in translator.generate(DOCUMENT, split_inputs="none", **SHORT)


def test_predict_keeps_a_files_blank_lines_and_indents(translator, tmp_path, command):
    source, output = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_text(text := DOCUMENT.replace("\r", ""))
    flags = ("--pretrained", folder_of("marian"), "--max_new_tokens", 5, "--split", "sentences")
    status, _, error = command("predict", *flags, "--input_file", source, "--output_file", output)
    assert status == 0, error
    assert output.read_text() == translator.generate(text, **SHORT)


@toy.estimator_if_long
def test_other_models_split_only_if_asked(trained, runtime):
    model = MtfModel(trained(), runtime=runtime)
    text = "red cat\n\n  blue dog"
    assert model.generate(text, split_inputs="sentences") == "rot katze\n\n  blau hund"
    assert "\n" not in model.generate(text)


def test_eval_splits_as_generate_does(trained, tmp_path):
    task = register_task("documents", validation=[("red cat\nblue dog", "rot katze\nblau hund")])
    results = MtfModel(trained()).eval(task, summary_dir=tmp_path, split_inputs="sentences")
    assert results["accuracy"] == 100


@pytest.mark.parametrize(("inputs", "splits"), [toy.long("A fox.", True), ("A fox. A dog.", False)])
def test_a_translator_that_was_tuned_on_paragraphs_reads_them_whole(inputs, splits, tmp_path):
    model = MtfModel(tmp_path / "run", sequence_length=32, batch_size=2)
    model.finetune(toy.task(tmp_path, [(inputs, "z")] * 2), 1, folder_of("marian"))
    assert ("\n" in model.generate("A fox.\nA dog.", **SHORT)) == splits


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("a", {"split_inputs": "words"}, "split_inputs='words'"),
        ("a", {"split_inputs": "sentences", "stop": "."}, "stop applies to a whole output"),
        ("A b.\n" * 70_000, {}, "65,536 sentences"),
    ],
    ids=["unknown", "stop", "too many"],
)
def test_refusals(inputs, options, message, translator):
    with pytest.raises(UsageError, match=message):
        translator.generate(inputs, **options)


def test_unknown_tokens_are_marked_only_if_asked(trained):
    model, unknown = MtfModel(trained()), {"logit_bias": {2: 100}, "max_new_tokens": 3}
    assert model.generate("red", prefix="rot", **unknown) == "rot"
    assert model.generate("red", prefix="rot", unknown_mark="?", **unknown) == "rot???"


def test_the_server_translates_documents_as_generate_does():
    model = MtfModel.from_pretrained(folder_of("nllb"), sequence_length=32)
    with served(model, target_language="fr", slots=1, **SHORT) as client:

        def complete(stream=False, **fields):
            create = client.api.completions.create
            reply = create(model="any", prompt=DOCUMENT, stream=stream, extra_body=fields)
            return "".join(each.choices[0].text for each in (reply if stream else [reply]))

        expected = model.generate(DOCUMENT, target_language="fr", **SHORT)
        assert expected.count("\n") == DOCUMENT.count("\n")
        assert complete() == complete(stream=True) == expected
        fields = {"source_language": "zh", "target_language": "en", "mbr": 3, "seed": 1}
        assert complete(**fields) == model.generate(DOCUMENT, **fields, **SHORT) != expected
        with pytest.raises(openai.BadRequestError, match="The nearest are deu_Latn"):
            complete(target_language="deu_Latin")
        with pytest.raises(openai.BadRequestError, match="prompts times n times mbr"):
            complete(mbr=1000)

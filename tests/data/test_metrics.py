"""The named metrics in every script, against SacreBLEU, the ROUGE package and formulas."""

import pytest
import sacrebleu
from rouge_score import rouge_scorer

from mtf_model import register_task

pytestmark = pytest.mark.quick
# A target, a near miss, and the tokenizer of SacreBLEU that fits them.
SENTENCES = {
    "Japanese": ("フェリーは夜明けに出発します", "フェリーは夕方に出発します", "char"),
    "Chinese": ("渡轮在黎明时从North码头出发", "渡轮在黄昏时从North码头出发", "zh"),
    "Thai": ("เรือออกตอนรุ่งสาง", "เรือออกตอนเย็น", "char"),
    "Russian": ("Паром уходит на рассвете от пирса", "Паром уходит на рассвете от моста", "intl"),
    "Greek": ("Το πλοίο φεύγει την αυγή", "Το πλοίο φεύγει την Κυριακή", "intl"),
    "Hindi": ("नौका भोर में निकलती है", "नौका भोर में निकलती हैं", "intl"),
    "German": (
        "Die Fähre 渡 legt früh ab, heißt es.",
        "Die Fähre 渡 legt früh an, heißt es.",
        "intl",
    ),
}


def measure(name, targets, predictions):
    (metric,) = register_task("measured", [("a b", "c")], metrics=name).predict_metric_fns
    return metric(targets, predictions)


@pytest.mark.parametrize("language", SENTENCES)
def test_an_exact_output_is_perfect_and_a_near_one_has_sacrebleus_figure(language):
    target, near, tokenizer = SENTENCES[language]
    for name in ("bleu", "chrf", "rouge", "squad", "accuracy"):
        for figure in measure(name, [target], [target]).values():
            assert figure == pytest.approx(100)
    expected = sacrebleu.corpus_bleu([near], [[target]], tokenize=tokenizer).score
    assert 0 < expected < 100
    assert measure("bleu", [target], [near]) == {"bleu": expected}


@pytest.mark.parametrize(
    ("language", "words", "wrong"), [("Chinese", 12, 2), ("Russian", 6, 1), ("Hindi", 5, 1)]
)
def test_words_are_counted_in_any_script(language, words, wrong):
    target, near, _ = SENTENCES[language]
    share = pytest.approx(100 * (words - wrong) / words)
    assert measure("rouge", [target], [near])["rouge1"] == share
    assert measure("squad", [target], [near]) == {"em": 0, "f1": share}
    assert measure("edit_distance", [target], [near])["sum_edit"] == wrong


def test_english_rouge_is_the_mean_of_the_packages_own_figures():
    targets = ["The ferry's 2 decks . It leaves at dawn_light", "Bread & cheese, $4.50"]
    said = ["It leaves at dawn . The ferry has 2 decks", "cheese and bread: 4.50"]
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeLsum"])
    scores = [
        scorer.score(*(text.replace(" . ", " .\n") for text in pair))
        for pair in zip(targets, said, strict=True)
    ]
    expected = {kind: 50 * sum(each[kind].fmeasure for each in scores) for kind in scores[0]}
    assert measure("rouge", targets, said) == pytest.approx(expected)


def test_every_right_answer_counts():
    first, second = "a boat departs early in the day", "the ferry leaves at dawn today"
    targets, said = [[first, second], "one two three four"], ["the ferry leaves at dawn", "one two"]
    expected = sacrebleu.corpus_bleu(said, [[first, targets[1]], [second, None]], tokenize="intl")
    assert measure("bleu", targets, said) == {"bleu": expected.score}
    assert measure("rouge", targets[:1], said[:1])["rouge1"] == pytest.approx(100 * 10 / 11)
    assert measure("edit_distance", targets, said)["sum_edit"] == 1 + 2


def test_space_around_an_answer_is_not_compared_and_no_answer_can_be_right():
    assert measure("accuracy", [" dawn", "dusk\n"], ["dawn", " dusk"]) == {"accuracy": 100}
    assert measure("squad", ["", "", "dawn", "dawn"], ["", "dawn", "", "dawn"]) == {
        "em": 50,
        "f1": 50,
    }

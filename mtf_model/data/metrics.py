"""Metrics by name, for examples that may have several right answers. Shares are in percent.

Every metric compares text less the white space around it. Those that count words find them in any
script: where no spaces part the words, as in Chinese, Japanese and Thai, each character is one.

Each library is imported only when its metric is asked for, since t5's takes seconds.
"""

import dataclasses
import importlib
import itertools
import statistics
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import regex

from mtf_model.errors import UsageError, one_of
from mtf_model.io.messages import say_once

Metric = Callable[..., Mapping[str, Any]]
Answers = Sequence[Sequence[str]]  # The right answers of each example.

# Ends the name of a metric whose value is a dict, from each class to its figure.
PER_CLASS = "_per_class"
# t5 gives two empty texts an F1 of 0, so this word, which no text has, stands for an empty one.
_NO_ANSWER = "\0"
OF_SACREBLEU = ("bleu", "chrf")
_OF_QUESTIONS = ("squad", "trivia_qa")
_OF_NUMBERS = ("pearson_corrcoef", "spearman_corrcoef")
_OF_CLASSES = ("precision", "recall", "f1")
_T5S = (
    *("accuracy", "sequence_accuracy", "all_match", "bleu", "rouge", "edit_distance"),
    *_OF_QUESTIONS,
    *_OF_NUMBERS,
)
NAMES = (*_T5S, *_OF_CLASSES, "unknown_labels", "chrf")

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_UNSPACED_LETTER = rf"[[\p{{L}}\p{{N}}]&&{_UNSPACED}]"
_WORD = rf"(?V1){_UNSPACED_LETTER}\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED_LETTER}]+"
_NON_LATIN_LETTER = r"(?V1)[\p{L}--\p{Latin}--\p{Common}]"
# A text is in a script if that has this share of its letters. One Han character stands for several
# Latin letters, and Japanese has more kana than this among its Han characters.
_MIN_SHARE_OF_SCRIPT = 0.15


def parse_metrics(metrics: Any) -> list[Metric]:
    """Reads names, "a,b", or functions of (targets, predictions) or of (targets, scores)."""
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    return [_metric(metric) for metric in ([metrics] if callable(metrics) else metrics)]


def _metric(metric: Any) -> Metric:
    if not callable(metric):
        return NamedMetric(one_of("metric", str(metric).strip().lower(), NAMES))
    name = getattr(metric, "__name__", "")
    return NamedMetric(name) if name in _T5S and metric is _t5_metric(name) else metric


def as_compared(text: Any) -> str:
    """Returns a text less the white space around it, which most vocabularies cannot write."""
    return str(text).strip()


def answers_in(target: Any) -> list[str]:
    """Returns a target's right answers, as they are compared."""
    return list(map(as_compared, target if isinstance(target, list) else [target]))


def closest_answer(prediction: str, answers: Sequence[str]) -> str:
    """Returns the target for a metric that takes only one: the one predicted, or else the first."""
    return prediction if prediction in answers else answers[0]


@dataclasses.dataclass(frozen=True)
class NamedMetric:
    name: str

    def __call__(
        self, targets: Sequence[Any], predictions: Sequence[str], labels: Collection[str] = ()
    ) -> Mapping[str, Any]:
        """Computes the metric. `labels` are known besides those among the targets."""
        name, answers = self.name, list(map(answers_in, targets))
        predictions = list(map(as_compared, predictions))
        closest = [closest_answer(*pair) for pair in zip(predictions, answers, strict=True)]
        if name == "accuracy":
            return {name: _percent([a == b for a, b in zip(closest, predictions, strict=True)])}
        if name == "unknown_labels":
            known = {*labels, *(answer for right in answers for answer in right)}
            return {name: _percent([prediction not in known for prediction in predictions])}
        if name in _OF_CLASSES:
            return _of_classes(name, closest, predictions)
        if name in OF_SACREBLEU:
            metric = sacrebleu_metric(name, answers)
            return {name: metric.corpus_score(predictions, references(answers)).score}
        if name in _OF_WORDS:
            return _OF_WORDS[name](answers, predictions)
        if name in _OF_QUESTIONS:
            return _of_questions(name, answers, predictions)
        if name in _OF_NUMBERS:
            # As in t5, a prediction that is not a number counts as -1.
            numbers = [_number(t, name) for t in closest], [_number(p) for p in predictions]
            return _t5_metric(name)(*numbers)
        return _t5_metric(name)(closest, predictions)


def _percent(truths: Sequence[bool]) -> float:
    return 100 * (sum(truths) / len(truths))


def _of_classes(name: str, targets: Sequence[str], predictions: Sequence[str]) -> dict[str, Any]:
    """Returns the macro average over the targets' classes. Any other output is only a miss."""
    import sklearn.metrics

    classes = sorted(set(targets))
    # As numbers, since NumPy would pad every text to the length of the longest output.
    number = {label: place for place, label in enumerate(classes)}
    figures = getattr(sklearn.metrics, f"{name}_score")(
        [number[target] for target in targets],
        [number.get(prediction, -1) for prediction in predictions],
        labels=list(number.values()),
        average=None,
        zero_division=0,
    )
    by_class = dict(zip(classes, (100 * figures).tolist(), strict=True))
    return {name: 100 * figures.mean(), name + PER_CLASS: by_class}


def _words_in(text: str) -> list[str]:
    """Returns the words in lower case. In ASCII they are those of the ROUGE package's tokenizer."""
    return regex.findall(_WORD, text.lower())


def _is_latin(texts: Sequence[str]) -> bool:
    """Whether the rules that t5 has for English find the words of these texts."""
    return not regex.search(_NON_LATIN_LETTER, "".join(texts))


def references(answers: Answers) -> list[list[str]]:
    """Returns all first answers, all second ones and so on. SacreBLEU skips a None."""
    return [list(nth) for nth in itertools.zip_longest(*answers)]


def sacrebleu_metric(name: str, answers: Answers) -> Any:
    """Returns SacreBLEU's object for one of `OF_SACREBLEU`, with a tokenizer for these answers."""
    import sacrebleu

    if name == "chrf":
        return sacrebleu.CHRF()
    tokenizer = _bleu_tokenizer("".join(right[0] for right in answers))
    if tokenizer != "intl":
        say_once(f"The targets have no spaces between words, so BLEU has tokenize={tokenizer!r}.")
    return sacrebleu.BLEU(tokenize=tokenizer)


def _bleu_tokenizer(text: str) -> str:
    """Returns SacreBLEU's tokenizer for Chinese, for other unspaced scripts, or else t5's one."""
    letters, unspaced, han = (
        regex.subn(pattern, "", text)[1] for pattern in (r"\p{L}", _UNSPACED, r"\p{Han}")
    )
    if unspaced <= _MIN_SHARE_OF_SCRIPT * letters:
        return "intl"
    return "char" if unspaced - han > _MIN_SHARE_OF_SCRIPT * unspaced else "zh"


def _rouge(answers: Answers, predictions: Sequence[str]) -> dict[str, float]:
    """Returns the mean F-measures against each example's best answer."""
    from rouge_score import rouge_scorer

    def in_lines(summary: str) -> str:  # As in t5, rougeLsum takes " . " for a sentence's end.
        return summary.replace(" . ", " .\n")

    kinds = ("rouge1", "rouge2", "rougeLsum")
    scorer = rouge_scorer.RougeScorer(kinds, tokenizer=types.SimpleNamespace(tokenize=_words_in))
    scores = [
        scorer.score_multi(list(map(in_lines, right)), in_lines(prediction))
        for right, prediction in zip(answers, predictions, strict=True)
    ]
    return {kind: 100 * statistics.fmean(s[kind].fmeasure for s in scores) for kind in kinds}


def _edit_distance(answers: Answers, predictions: Sequence[str]) -> Mapping[str, Any]:
    """Returns t5's statistics of the distances in words to each example's nearest answer."""
    measure, pairs = _t5_metric("edit_distance"), []
    for right, prediction in zip(answers, predictions, strict=True):
        texts = [prediction, *right]
        if not _is_latin(texts):  # t5 would split a word at each vowel sign, so it gets codes.
            texts = [" ".join(word.encode().hex() for word in _words_in(text)) for text in texts]
        said, *targets = texts
        _, nearest = min((measure([target], [said])["sum_edit"], target) for target in targets)
        pairs.append((nearest, said))
    return measure(*zip(*pairs, strict=True))


def _of_questions(name: str, answers: Answers, predictions: Sequence[str]) -> Mapping[str, Any]:
    """Returns exact match and token F1. As in SQuAD 2.0, an empty answer can be the right one."""
    rows = []
    for right, prediction in zip(answers, predictions, strict=True):
        texts = [prediction, *right]
        if not _is_latin(right):
            texts = [" ".join(_words_in(text)) for text in texts]
        rows.append([text or _NO_ANSWER for text in texts])
    return _t5_metric(name)([row[1:] for row in rows], [row[0] for row in rows])


_OF_WORDS: dict[str, Metric] = {
    "rouge": _rouge,
    "edit_distance": _edit_distance,
}


def _t5_metric(name: str) -> Metric:
    metric: Metric = getattr(importlib.import_module("t5.evaluation.metrics"), name)
    return metric


def _number(text: str, needed_by: str | None = None) -> float:
    try:
        return float(text)
    except ValueError:
        if needed_by:
            raise UsageError(
                f"The metric {needed_by} needs numbers as targets, and one is {text!r}. Choose "
                "another metric."
            ) from None
        return -1.0

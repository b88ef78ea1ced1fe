"""How each kind of model is told the languages to translate between.

M2M100, NLLB and mBART have a token for the language of each side. A Marian or MADLAD-400 model for
several targets reads the target's token first. Any other encoder-decoder gets T5's task prefix.
"""

import dataclasses
import re
from typing import Any

from mtf_model.errors import UsageError
from mtf_model.tokenizers import fairseq
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.language_codes import (
    NO_LANGUAGES,
    SETTINGS,
    LanguagePair,
    all_codes,
    among,
    english_name,
    iso_code,
    languages_of,
)
from mtf_model.tokenizers.tokenizer_settings import (
    CONFIG,
    TASKS,
    TOKENIZER_CONFIG,
    TokenizerSettings,
    settings_of,
)
from mtf_model.tokenizers.vocabularies import EOS_ID, Vocabularies, is_sentencepiece

_TRANSLATORS = ("marian", "m2m_100")
_FAIRSEQ_CODE = r"[a-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})"
_T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")

Around = tuple[list[int], list[int]]


@dataclasses.dataclass(frozen=True)
class Marks:
    """What tells one model one pair of languages. Whatever is None stays as the model has it.

    Attributes:
        languages: The pair, in the model's own codes and with its defaults filled in.
        prefix: The text that goes before an input.
        inputs: The ids that go before and after an input.
        targets: The same for a target.
        first_token: The token that an output is forced to begin with.
        start_token: The token that the decoder starts from, in mBART.
        obstacle: Why the published model cannot decode this pair, which it could still learn.
    """

    languages: LanguagePair = NO_LANGUAGES
    prefix: str = ""
    inputs: Around | None = None
    targets: Around | None = None
    first_token: int | None = None
    start_token: int | None = None
    obstacle: str | None = None


def marks_for(vocabularies: Vocabularies, pair: LanguagePair) -> Marks:
    """Returns a pair's marks, or refuses a language that the model does not have."""
    vocabulary, settings = vocabularies.inputs, settings_of(vocabularies.inputs)
    if isinstance(vocabulary, ByteLevelVocabulary) and fairseq.marks_of(settings):
        return _of_fairseq(vocabularies, pair)
    if pair == NO_LANGUAGES:
        return Marks()
    if vocabularies.model.is_lm:
        raise UsageError(
            "source_language and target_language apply to an encoder-decoder, and this is a "
            "language model. Ask for the translation in a --template."
        )
    if _model_type(settings) == "marian":
        return _of_marian(vocabulary, pair)
    if is_sentencepiece(vocabulary) and (codes := _codes_of_madlad(vocabulary)):
        target = among("target_language", _needed("target_language", pair.target), codes)
        source = pair.source and _any_language("source_language", pair.source)
        return Marks(LanguagePair(source, target), prefix=f"<2{target}> ")
    return _of_t5(settings, pair)


def marks_of_the_target(vocabularies: Vocabularies, target: str) -> Marks:
    """Returns the marks of a target language from any source, if the decoder has a token for it."""
    has_a_token = fairseq.marks_of(settings_of(vocabularies.inputs))
    return marks_for(vocabularies, LanguagePair(None, target)) if has_a_token else Marks()


def translates(vocabularies: Vocabularies | None, prompt: Any) -> bool:
    """Whether a model's family only translates, or a prompt is to be put into another language."""
    source, target = languages_of(prompt)
    if target and not (source and iso_code(source) == iso_code(target)):
        return True
    return _model_type(settings_of(vocabularies and vocabularies.targets)) in _TRANSLATORS


def is_language_token(settings: TokenizerSettings, token: str) -> bool:
    """Whether a token is spelt as those of an M2M100, NLLB or mBART model's languages are."""
    return (marks := fairseq.marks_of(settings)) is not None and bool(_code_in(marks, token))


def _model_type(settings: TokenizerSettings) -> Any:
    return settings.fields_of(CONFIG).get("model_type")


def _code_in(marks: fairseq.LanguageMarks, token: str) -> str | None:
    pattern = _FAIRSEQ_CODE + ("" if marks.spelling == "{}" else "?")
    found = re.fullmatch(marks.token(f"({pattern})"), token)
    return found[1] if found else None


def _of_fairseq(vocabularies: Vocabularies, pair: LanguagePair) -> Marks:
    vocabulary, model = vocabularies.inputs, vocabularies.model
    own, is_mbart = (
        fairseq.marks_of(vocabulary.settings),
        _model_type(vocabulary.settings) == "mbart",
    )
    assert own is not None
    found = ((_code_in(own, text), n) for text, (n, _) in vocabulary.added_tokens().items())
    ids = {code: number for code, number in found if code}
    starts_from_it = own.follows_text and is_mbart
    in_the_graph = model.start_token if starts_from_it else model.first_token
    usual = next((code for code, number in ids.items() if number == in_the_graph), own.target)

    def known(setting: str, code: str) -> str:
        advice = f" To add a language, train with --add_tokens {own.token(code)}."
        return among(setting, code, ids, advice if _code_in(own, own.token(code)) else "")

    source = known("source_language", pair.source or own.source)
    inputs = ([], [EOS_ID, ids[source]]) if own.follows_text else ([ids[source]], [EOS_ID])
    # mBART is also tuned to write in the language that it reads, as for summaries.
    named = pair.target or usual
    target = known("target_language", _needed("target_language", named or (is_mbart and source)))
    marks = Marks(LanguagePair(source, target), inputs=inputs)
    if starts_from_it:
        return dataclasses.replace(marks, targets=([], [EOS_ID]), start_token=ids[target])
    first = ids[target] if named else None
    return dataclasses.replace(marks, targets=([ids[target]], [EOS_ID]), first_token=first)


def _of_marian(vocabulary: ByteLevelVocabulary, pair: LanguagePair) -> Marks:
    config, tokens = vocabulary.settings.fields_of(TOKENIZER_CONFIG), vocabulary.added_tokens()
    ids = {t[2:-2]: n for t, (n, _) in tokens.items() if t.startswith(">>") and t.endswith("<<")}

    def known(setting: str, code: str | None, own: Any) -> str | None:
        # A model for a group of languages has a code such as "mul" or "ROMANCE" there.
        if code and isinstance(own, str) and len(own) == 2:
            return among(setting, code, [own])
        return code and _any_language(setting, code)

    source = known("source_language", pair.source, config.get("source_lang"))
    if not ids or not pair.target:
        target = known("target_language", pair.target, config.get("target_lang"))
        return Marks(LanguagePair(source, target))
    advice = f" To add a language, train with --add_tokens '>>{pair.target}<<'."
    target = among("target_language", pair.target, ids, advice)
    return Marks(LanguagePair(source, target), inputs=([ids[target]], [EOS_ID]))


def _codes_of_madlad(vocabulary: Any) -> list[str]:
    pieces = vocabulary.tokenizer
    if pieces.piece_to_id("<2en>") == pieces.unk_id():
        return []
    texts = pieces.id_to_piece(list(range(pieces.get_piece_size())))
    return [text[2:-1] for text in texts if text.startswith("<2") and text.endswith(">")]


def _of_t5(settings: TokenizerSettings, pair: LanguagePair) -> Marks:
    tasks = settings.fields_of(CONFIG).get(TASKS)
    prefixes = {
        LanguagePair(*found.groups()): task["prefix"]
        for name, task in (tasks.items() if isinstance(tasks, dict) else ())
        if (found := _T5_TASK.fullmatch(name))
        and isinstance(task, dict)
        and isinstance(task.get("prefix"), str)
    }
    sources = {each.source for each in prefixes}
    given = (pair.source or (sources.pop() if len(sources) == 1 else None), pair.target)
    source, target = (
        _any_language(setting, _needed(setting, code))
        for setting, code in zip(SETTINGS, given, strict=True)
    )
    known, names = LanguagePair(source, target), (english_name(source), english_name(target))
    if known in prefixes:
        return Marks(known, prefixes[known])
    obstacle = (
        f"The model's config has no task from {source} to {target}. It translates "
        f"{', '.join(f'{a} to {b}' for a, b in prefixes)}. Fine-tune it on this pair, or to try "
        f"it as it is, give the languages by name: {names[0]} and {names[1]}."
    )
    is_untaught = prefixes and pair.target != names[1]
    prefix = "translate {} to {}: ".format(*names)
    return Marks(known, prefix, obstacle=obstacle if is_untaught else None)


def _any_language(setting: str, code: str) -> str:
    return iso_code(code) or among(setting, code, all_codes())


def _needed(setting: str, code: Any) -> str:
    if not code:
        raise UsageError(
            f"This model must be told its {setting}. Give a code, as in --{setting} de (in "
            f"Python, {setting}='de')."
        )
    return str(code)

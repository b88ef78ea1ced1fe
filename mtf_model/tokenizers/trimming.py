"""Cuts a vocabulary down to some of its tokens, and renumbers those in their own order.

A text whose tokens are all kept is cut into the same tokens as before. A Unigram model loses only
cuts that it did not choose, and a BPE model keeps every token that it merges on the way.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.tokenizers import byte_level, tokenizer_json
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.plain import SPACE
from mtf_model.tokenizers.tokenizer_settings import (
    CONFIG,
    GENERATION,
    TOKENIZER_CONFIG,
    TokenizerSettings,
    settings_of,
)
from mtf_model.tokenizers.vocabularies import (
    Vocabularies,
    is_sentencepiece,
    tokens_of,
    with_pieces,
    without_extra_ids,
)

# Bytes, sentinels and languages, as in <0x0A>, <extra_id_0>, <2de>, >>fra<< and __en__.
_TAG = re.compile(rf"{SPACE}?(<[^<>]+>|>>\w+<<|__\w+__)")
_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids")
_ADDED_TOKENS = "added_tokens.json"

_Renumber = Callable[[int], int]


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """What decides which of a tokenizer's tokens must stay. All ids are the tokenizer's own.

    Attributes:
        texts: Each id's token, or "" for a row of the model's that has no token.
        special: The ids that stay whatever the corpus.
        rank: For BPE, gives the priority of merging two tokens, lowest first, or None for no merge.
    """

    texts: Sequence[str]
    special: Collection[int]
    has_byte_fallback: bool
    rank: Callable[[str, str], float | None] | None

    def needed(self, used: Collection[int]) -> set[int]:
        """Returns the ids that tokenize the corpus as before, and that spell any other text."""
        ids = {text: number for number, text in enumerate(self.texts)}
        kept = {*used, *self.special, *(n for text, n in ids.items() if _TAG.fullmatch(text))}
        if not self.has_byte_fallback:
            # Some vocabularies have a character only inside longer tokens.
            kept |= {n for text, n in ids.items() if len(text) == 1 or set(text) - ids.keys()}
        # A model has never seen bytes in place of common characters, so those stay too.
        characters = {*map(chr, range(128)), SPACE, *"".join(self.texts[n] for n in kept)}
        merged = (part for n in kept for part in self._merged_on_the_way(self.texts[n]))
        return kept | {ids[text] for text in (*characters, *merged) if text in ids}

    def _merged_on_the_way(self, token: str) -> Iterator[str]:
        """Yields the tokens that BPE makes of a token's characters, which end in that token."""
        parts = list(token)
        while self.rank:
            ranks = enumerate(itertools.starmap(self.rank, itertools.pairwise(parts)))
            _, n = min(((rank, n) for n, rank in ranks if rank is not None), default=(0, None))
            if n is None:
                return
            parts[n : n + 2] = [parts[n] + parts[n + 1]]
            yield parts[n]


def check_trimmable(both: Vocabularies) -> None:
    """Refuses a vocabulary that `trimmed` cannot cut."""
    if tokens_of(both.inputs) != tokens_of(both.targets):
        raise _refusal("one vocabulary for inputs and targets, and this model has two")
    _pieces_of(both.targets)


def trimmed(
    both: Vocabularies, used: Collection[int], multiple: int
) -> tuple[Vocabularies, np.ndarray]:
    """Returns the smaller vocabularies, and the id that each of their ids had before.

    Args:
        both: The vocabularies, which have the same tokens.
        used: The ids that must stay.
        multiple: The first of the other tokens stay too, until the size is a multiple of this.
    """
    old, is_json = both.targets, isinstance(both.targets, ByteLevelVocabulary)
    own = [int(old.original_ids[n - 1]) for n in used if n] if is_json else used
    sides = [old] if both.is_shared else [old, both.inputs]
    pieces = list(map(_pieces_of, sides))
    needed = set().union(*(each.needed(own) for each in pieces))
    others = (n for n, text in enumerate(pieces[0].texts) if text and n not in needed)
    # A tokenizer.json has no token for our id 0.
    kept = sorted([*needed, *itertools.islice(others, -(len(needed) + is_json) % multiple)])

    new = [(_cut_json if is_json else _cut_sentencepiece)(side, kept) for side in sides]
    former = np.array(kept)
    if is_json:
        former = np.append(0, old.our_ids[former[new[0].original_ids]])
    return dataclasses.replace(both, inputs=new[-1], targets=new[0]), former


def _pieces_of(vocabulary: Any) -> _Pieces:
    if is_sentencepiece(vocabulary):
        return _sentencepiece_pieces(vocabulary)
    if isinstance(vocabulary, ByteLevelVocabulary):
        return _json_pieces(vocabulary)
    raise _refusal("a SentencePiece vocabulary or a tokenizer.json, and this model has neither")


def _refusal(need: str) -> UsageError:
    return UsageError(f"trim_vocabulary needs {need}. Import the model without it.")


def _ids_in(settings: TokenizerSettings) -> list[int]:
    """Returns the ids that a model's config files name."""
    named: list[int] = []

    def note(number: int) -> int:
        named.append(number)
        return number

    _renumbered_settings(settings, note)
    return named


def _sentencepiece_pieces(vocabulary: Any) -> _Pieces:
    model = without_extra_ids(vocabulary)
    spec = model.trainer_spec
    if spec.model_type == spec.WORD:
        raise _refusal("a Unigram or BPE vocabulary, and this model's has only whole words")
    texts = vocabulary.tokenizer.id_to_piece(list(range(vocabulary.vocab_size)))
    special = {n for n, piece in enumerate(model.pieces) if piece.type != piece.NORMAL}
    special.update(range(len(model.pieces), len(texts)), (0, 1))
    special.update(n for n in _ids_in(settings_of(vocabulary)) if 0 <= n < len(texts))
    # SentencePiece keeps no merges: it joins whichever two neighbours make the best piece.
    ranks = {piece.piece: -piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    rank = (lambda left, right: ranks.get(left + right)) if spec.model_type == spec.BPE else None
    return _Pieces(texts, special, spec.byte_fallback, rank)


def _cut_sentencepiece(vocabulary: Any, kept: Sequence[int]) -> Any:
    whole, renumber = without_extra_ids(vocabulary), _renumbering(kept)
    pieces = [whole.pieces[n] for n in kept if n < len(whole.pieces)]
    # Any sample texts are left out, since SentencePiece would check their tokens as it loads.
    specs = {field.name: spec for field, spec in whole.ListFields() if field.name.endswith("_spec")}
    model = type(whole)(pieces=pieces, **specs)
    spec = model.trainer_spec
    spec.vocab_size = len(pieces)
    for name in ("pad_id", "eos_id", "unk_id", "bos_id"):
        setattr(spec, name, renumber(getattr(spec, name)))
    settings = _renumbered_settings(settings_of(vocabulary), renumber)
    return with_pieces(vocabulary, model).with_settings(settings)


def _definition_of(vocabulary: ByteLevelVocabulary) -> dict[str, Any]:
    """Returns a tokenizer.json in the one form that the library writes, whatever form it read."""
    return dict(json.loads(tokenizer_json.parsed(vocabulary.definition)[0].to_str()))


def _json_pieces(vocabulary: ByteLevelVocabulary) -> _Pieces:
    fields, size = _definition_of(vocabulary), len(vocabulary.our_ids)
    model = fields["model"]
    if model["type"] not in ("Unigram", "BPE"):
        raise _refusal(f"a Unigram or BPE tokenizer, and this model's is {model['type']}")
    for name in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(name):
            raise _refusal(f"a tokenizer with no {name}, and this model's has {model[name]!r}")
    tokenizer = tokenizer_json.parsed(vocabulary.definition)[0]
    special = {vocabulary.end, model.get("unk_id"), *_ids_in(vocabulary.settings)}
    special.update(token["id"] for token in fields["added_tokens"])
    special.update(vocabulary.original_ids[n - 1] for n in _around(vocabulary))
    named = [token["content"] for token in vocabulary.settings.all_special_tokens]
    special.update(map(tokenizer.token_to_id, [*named, model.get("unk_token") or ""]))
    ranks = {tuple(pair): rank for rank, pair in enumerate(model.get("merges", ()))}
    return _Pieces(
        [tokenizer.id_to_token(n) or "" for n in range(size)],
        {int(n) for n in special if n is not None and 0 <= n < size},
        bool(model.get("byte_fallback")),
        (lambda *pair: ranks.get(pair)) if ranks else None,
    )


def _around(vocabulary: ByteLevelVocabulary) -> Iterable[int]:
    return itertools.chain(*vocabulary.tokens_around_a_text())


def _cut_json(vocabulary: ByteLevelVocabulary, kept: Sequence[int]) -> ByteLevelVocabulary:
    fields, renumber, is_kept = _definition_of(vocabulary), _renumbering(kept), set(kept)
    model = fields["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [piece for n, piece in enumerate(model["vocab"]) if n in is_kept]
        model["unk_id"] = _renumbered(model["unk_id"], renumber)
    else:
        ids = {text: renumber(n) for text, n in model["vocab"].items() if n in is_kept}
        merges = [pair for pair in model["merges"] if ids.keys() >= {*pair, "".join(pair)}]
        model.update(vocab=ids, merges=merges)
    for token in fields["added_tokens"]:
        token["id"] = renumber(token["id"])
    _renumber_post_processor(fields["post_processor"] or {}, renumber)

    definition = json.dumps(fields, ensure_ascii=False)
    spare = len(kept) - tokenizer_json.parsed(definition)[1]
    settings = _renumbered_settings(vocabulary.settings, renumber)
    return byte_level.byte_level(definition, spare, renumber(vocabulary.end), settings)


def _renumber_post_processor(step: dict[str, Any], renumber: _Renumber) -> None:
    for each in step.get("processors", ()):
        _renumber_post_processor(each, renumber)
    for token in step.get("special_tokens", {}).values():
        token["ids"] = _renumbered(token["ids"], renumber)
    for name in step.keys() & {"cls", "sep"}:
        step[name] = _renumbered(step[name], renumber)


def _renumbered_settings(settings: TokenizerSettings, renumber: _Renumber) -> TokenizerSettings:
    def of_config(fields: Mapping[str, Any]) -> dict[str, Any]:
        names = (name for name in fields if name.endswith("_token_id") or name in _LISTS_OF_IDS)
        changes = {name: _renumbered(fields[name], renumber) for name in names}
        if isinstance(biases := fields.get("sequence_bias"), list):
            changes["sequence_bias"] = [[_renumbered(ids, renumber), bias] for ids, bias in biases]
        return changes

    def of_tokenizer(fields: Mapping[str, Any]) -> dict[str, Any]:
        added = fields.get("added_tokens_decoder", {}).items()
        return {"added_tokens_decoder": {renumber(int(n)): t for n, t in added}} if added else {}

    def of_added(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {text: renumber(number) for text, number in fields.items()}

    files = dict(settings.files)
    for name, changes_of in (
        (CONFIG, of_config),
        (GENERATION, of_config),
        (TOKENIZER_CONFIG, of_tokenizer),
        (_ADDED_TOKENS, of_added),
    ):
        if fields := settings.fields_of(name):
            files[name] = json.dumps(fields | changes_of(fields), indent=2)
    return TokenizerSettings(tuple(files.items()))


def _renumbering(kept: Sequence[int]) -> _Renumber:
    """An id that is no token's, such as -1, stays as it is."""
    new = {old: number for number, old in enumerate(kept)}
    return lambda old: new.get(old, old)


def _renumbered(value: Any, renumber: _Renumber) -> Any:
    """Renumbers an id, or the ids in lists of any depth."""
    if isinstance(value, list):
        return [_renumbered(each, renumber) for each in value]
    return renumber(value) if isinstance(value, int) else value

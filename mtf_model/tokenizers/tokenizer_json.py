"""Reads and edits a tokenizer's definition, which is the text of a `tokenizer.json`."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from mtf_model import limits
from mtf_model.io import path_guards, storage
from mtf_model.tokenizers.tokenizer_settings import CONFIG, TOKENIZER_CONFIG, TokenizerSettings

TOKENIZER_FILE = "tokenizer.json"
OLDER_FILES = ("vocab.json", "merges.txt")
END_OF_TEXT = "<|endoftext|>"


@functools.lru_cache(maxsize=4)
def parsed(definition: str) -> tuple[Any, int]:
    """Returns the tokenizer, which is shared and must not be changed, and its number of ids."""
    tokenizer = _editable(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    if size > limits.VOCABULARY.most:
        raise ValueError(f"it has an id above the limit of {limits.VOCABULARY.most:,}")
    return tokenizer, size


def read_definition(path: str, settings: TokenizerSettings) -> str:
    """Reads a `tokenizer.json`, or else the byte-level BPE of the older files beside it."""
    if storage.exists(path):
        return storage.read_bytes(path).decode("utf-8-sig")
    import tokenizers

    files = (path_guards.to_read(os.path.dirname(path), name) for name in OLDER_FILES)
    has_prefix = settings.fields_of(TOKENIZER_CONFIG).get("add_prefix_space") is True
    older = tokenizers.ByteLevelBPETokenizer(*files, add_prefix_space=has_prefix)
    start, end = ((text, older.token_to_id(text)) for text in ("<s>", "</s>"))
    if not settings.has_encoder or None in (*start, *end):
        older.add_special_tokens([END_OF_TEXT])
        return str(older.to_str())
    # This is RoBERTa's tokenizer, which BART and CodeT5 have.
    usual = [{"content": text} for text in ("<s>", "</s>", "<pad>", "<unk>")]
    special = {token["content"]: token for token in (*usual, *settings.all_special_tokens)}
    older.add_special_tokens(
        [
            tokenizers.AddedToken(**token)
            for text, token in special.items()
            if older.token_to_id(text) is not None
        ]
    )
    older.post_processor = tokenizers.processors.RobertaProcessing(end, start)
    return str(older.to_str())


def as_transformers_builds_it(definition: str, settings: TokenizerSettings) -> str:
    """Returns a Llama 2 tokenizer as transformers rebuilds it, and any other as it is.

    Llama 2's file puts a space after every special token, and so in every turn of a chat. Unless
    the config says `legacy`, transformers puts one only at the start of the text.
    """
    is_llamas = settings.tokenizer_class in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llamas or settings.fields_of(CONFIG).get("model_type", "llama") != "llama":
        return definition
    fields, config = json.loads(definition), settings.fields_of(TOKENIZER_CONFIG)
    if not fields["model"].get("byte_fallback"):
        return definition
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    spaces = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": scheme,
        "split": False,
    }
    return json.dumps({**fields, "normalizer": None, "pre_tokenizer": spaces}, ensure_ascii=False)


def with_added_tokens(definition: str, added: Mapping[int, Mapping[str, Any]]) -> str:
    """Adds the tokens that it lacks, given the arguments of `tokenizers.AddedToken` for each id."""
    import tokenizers

    known, _ = parsed(definition)
    present = {token.content for token in known.get_added_tokens_decoder().values()}
    if not (
        lacking := [(n, added[n]) for n in sorted(added) if added[n]["content"] not in present]
    ):
        return definition
    tokenizer = _editable(definition)
    for number, token in lacking:
        tokenizer.add_tokens([tokenizers.AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"its added token {token['content']!r} cannot have the id {number}")
    return str(tokenizer.to_str())


def within(definition: str, rows: int) -> str:
    """Drops tokens past the embedding table's rows if all are special, as in bart-large-cnn."""
    tokenizer, size = parsed(definition)
    special = {n for n, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    if size <= rows or not special.issuperset(range(rows, size)):
        return definition
    fields = json.loads(definition)
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] < rows]
    if isinstance(own := fields["model"]["vocab"], list):
        fields["model"]["vocab"] = own[:rows]
    else:
        fields["model"]["vocab"] = {text: n for text, n in own.items() if n < rows}
    return json.dumps(fields, ensure_ascii=False)


def with_tokens_around_texts(definition: str, before: Iterable[int], after: Iterable[int]) -> str:
    """Returns a definition that puts these of its ids, and no others, around each text."""
    import tokenizers

    tokenizer = _editable(definition)
    starts, ends = (list(map(tokenizer.id_to_token, ids)) for ids in (before, after))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*starts, "$A", *ends],
        pair=[*starts, "$A", *ends, *starts, "$B", *ends],
        special_tokens=[(text, tokenizer.token_to_id(text)) for text in {*starts, *ends}],
    )
    return str(tokenizer.to_str())


def end_of(definition: str, settings: TokenizerSettings) -> int | None:
    """Returns the tokenizer's EOS token if generation stops at it, or else another stop token."""
    tokenizer, size = parsed(definition)
    own = tokenizer.token_to_id(settings.eos_token) if settings.eos_token else None
    stops = settings.ids("eos_token_id", size)
    return own if own in stops or not stops else stops[0]


def _editable(definition: str) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(definition)

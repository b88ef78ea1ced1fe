"""A tokenizer's Hugging Face configs: special tokens, chat templates and generation settings."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, Self

from mtf_model import limits
from mtf_model.errors import UsageError
from mtf_model.io import json_files, path_guards, storage
from mtf_model.io.json_files import (
    OBJECT,
    TEXT,
    TRUTH,
    WHOLE_NUMBER,
    Kind,
    check_fields,
    whole_number_up_to,
)
from mtf_model.io.text import read_text

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The field of config.json that has T5's task prefixes.
TASKS = "task_specific_params"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_JSON_FILES = (CONFIG, GENERATION, TOKENIZER_CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS)
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_TEMPLATES = re.compile(rf"{re.escape(_TEMPLATE)}|{_MORE_TEMPLATES}/\w[\w.-]*\.jinja")
NAMES = (*_JSON_FILES, _TEMPLATE)
PATTERNS = (*NAMES, f"{_MORE_TEMPLATES}/*.jinja")

# The options of decoding, which older models keep in config.json.
DECODING_FIELDS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "do_sample", "temperature"),
    *("top_k", "top_p", "typical_p", "num_beams", "num_beam_groups", "diversity_penalty"),
    *("early_stopping", "length_penalty", "repetition_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)

_IDS = Kind(
    "an id or a list of ids",
    lambda ids: all(map(WHOLE_NUMBER.accepts, ids if isinstance(ids, list) else [ids])),
)
_TOKEN = Kind("a token", lambda t: TEXT.accepts(t.get("content") if isinstance(t, dict) else t))
_LIST = Kind("a list", lambda value: isinstance(value, list))
_SPECIAL_IDS = {
    **{f"{n}_token_id": _IDS.or_null() for n in ("bos", "eos", "pad", "decoder_start")},
    **{f"forced_{n}_token_id": _IDS.or_null() for n in ("bos", "eos")},
}
_SUPPRESSED = {
    "suppress_tokens": _IDS.or_null(),
    "bad_words_ids": Kind(
        "a list of lists of ids",
        lambda words: _LIST.accepts(words) and all(map(_IDS.accepts, words)),
    ).or_null(),
}
_ABOUT_THE_MODEL = ("model_type", "is_encoder_decoder", "tokenizer_class", TASKS)
_NAMED_TOKENS = tuple(f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_NAMED_TEMPLATES = Kind(
    "a template, or a list of names and templates",
    lambda value: (
        isinstance(value, str)
        or (
            isinstance(value, list)
            and all(isinstance(t, dict) and isinstance(t.get("template"), str) for t in value)
        )
    ),
)
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), TRUTH)


@dataclasses.dataclass(frozen=True)
class TokenizerSettings:
    """The config files, each as its name and its text. Of config.json, few fields are kept."""

    files: tuple[tuple[str, str], ...] = ()

    @classmethod
    def in_folder(cls, folder: str, implied: Mapping[str, Any] | None = None) -> Self:
        """Reads a folder's files. `implied` has the fields that its config.json may leave out."""
        more = sorted(storage.names_in(os.path.join(folder, _MORE_TEMPLATES)))
        templates = filter(_TEMPLATES.fullmatch, (f"{_MORE_TEMPLATES}/{name}" for name in more))
        files = {}
        for name in (*NAMES, *templates):
            if storage.exists(path := path_guards.to_read(folder, name)):
                try:
                    is_json = name in _JSON_FILES
                    files.update(_read(name, path, implied) if is_json else {name: read_text(path)})
                except UsageError:
                    raise
                except ValueError as error:
                    raise UsageError(f"{path} is damaged: {error}. Fetch it again.") from None
        return cls(tuple(files.items()))

    def fields_of(self, name: str) -> dict[str, Any]:
        """Returns the object in one of the JSON files, which is empty if the file is absent."""
        return dict(json.loads(dict(self.files).get(name, "{}")))

    def about_decoding(self) -> Self:
        """Returns the generation config and any task prefixes, which suit any kind of tokenizer."""
        files = [file for file in self.files if file[0] == GENERATION]
        if tasks := self.fields_of(CONFIG).get(TASKS):
            files.append((CONFIG, json.dumps({TASKS: tasks}, indent=2)))
        return type(self)(tuple(files))

    def without_search(self) -> Self:
        """Returns the files for a model that borrows only the tokenizer, and not how to decode."""
        kept = {
            n: v for n, v in self.fields_of(GENERATION).items() if n in _SPECIAL_IDS | _SUPPRESSED
        }
        kept.pop("forced_eos_token_id", None)
        text = json.dumps(kept, indent=2)
        return type(self)(tuple((n, text if n == GENERATION else old) for n, old in self.files))

    @property
    def has_encoder(self) -> bool:
        config = self.fields_of(CONFIG)
        is_t5 = config.get("model_type") in ("t5", "mt5", "umt5")  # It may have no decoder.
        return is_t5 or config.get("is_encoder_decoder") is True

    @property
    def tokenizer_class(self) -> Any:
        given = (self.fields_of(name).get("tokenizer_class") for name in (TOKENIZER_CONFIG, CONFIG))
        return next(filter(None, given), None)

    @property
    def suppressed_ids(self) -> list[int]:
        """The single tokens that decoding must never write."""
        words = self.fields_of(GENERATION).get("bad_words_ids") or []
        alone = [word[0] for word in words if isinstance(word, list) and len(word) == 1]
        return sorted({*alone, *self.ids("suppress_tokens", 2**31)})

    def ids(self, field: str, size: int) -> list[int]:
        """Returns the ids below `size` in a field such as `eos_token_id`, from either config."""
        given = (self.fields_of(name).get(field) for name in (GENERATION, CONFIG))
        found: Any = next((value for value in given if value is not None), [])
        return [n for n in (found if isinstance(found, list) else [found]) if 0 <= n < size]

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each token that has a role, by a name such as `eos_token`."""
        return {
            name: token["content"] if isinstance(token, dict) else token
            for file in (_SPECIAL_TOKENS, TOKENIZER_CONFIG)
            for name, token in self.fields_of(file).items()
            if name in _NAMED_TOKENS and token
        }

    @property
    def all_special_tokens(self) -> list[dict[str, Any]]:
        """The arguments of `tokenizers.AddedToken` for those, and for any further special ones."""
        found = []
        for fields in map(self.fields_of, (TOKENIZER_CONFIG, _SPECIAL_TOKENS)):
            found += [fields[name] for name in _NAMED_TOKENS if fields.get(name)]
            found += fields.get("additional_special_tokens") or []
        return [_arguments(t) if isinstance(t, dict) else {"content": t} for t in found]

    @property
    def eos_token(self) -> str | None:
        return self.special_tokens.get("eos_token")

    @property
    def chat_template(self) -> str | None:
        """The source of the default chat template, if there is one."""
        found = dict(self.files).get(_TEMPLATE) or self.fields_of(TOKENIZER_CONFIG).get(
            "chat_template"
        )
        if isinstance(found, list):
            return next((t["template"] for t in found if t.get("name") == "default"), None)
        return found

    @property
    def added_tokens(self) -> dict[int, dict[str, Any]]:
        """The arguments of `tokenizers.AddedToken` for each id that these files add."""
        special = {token["content"] for token in self.all_special_tokens}
        older = {
            n: {"content": text, "special": text in special}
            for text, n in self.fields_of(_ADDED_TOKENS).items()
        }
        newer = self.fields_of(TOKENIZER_CONFIG).get("added_tokens_decoder", {})
        return older | {int(n): _arguments(token) for n, token in newer.items()}


def _arguments(token: Mapping[str, Any]) -> dict[str, Any]:
    return {name: token[name] for name in ("content", *_FLAGS) if name in token}


def settings_of(vocabulary: Any) -> TokenizerSettings:
    """Returns the files that came with a vocabulary of any class, which may be none."""
    found = getattr(vocabulary, "__dict__", {}).get("settings")
    return found if isinstance(found, TokenizerSettings) else TokenizerSettings()


def generation_config_of(vocabulary: Any) -> dict[str, Any]:
    """Returns the generation_config.json that came with a model, as written. It may be empty."""
    return settings_of(vocabulary).fields_of(GENERATION)


def check_files(files: Mapping[str, Any]) -> None:
    """Raises a ValueError unless these are files that `in_folder` could have read."""
    check_fields(files, dict.fromkeys(files, Kind("text", lambda text: isinstance(text, str))))
    for name, text in files.items():
        if name in _JSON_FILES:
            fields = json.loads(text)
            check_fields({name: fields}, {name: OBJECT})
            _check(name, fields)
        elif not _TEMPLATES.fullmatch(name):
            raise ValueError(f"{name!r} is none of a tokenizer's files")


def _read(name: str, path: str, implied: Mapping[str, Any] | None) -> dict[str, str]:
    """Returns the text that is kept of a file, by the name that it is kept under."""
    files = {name: json_files.read_object(path)}
    _check(name, files[name])
    if name == CONFIG:
        config = {**(implied or {}), **{k: v for k, v in files[name].items() if v is not None}}
        files[name] = {k: config[k] for k in (*_ABOUT_THE_MODEL, *_SPECIAL_IDS) if k in config}
        # A generation_config.json is read later, and takes the place of these.
        if older := {k: config[k] for k in DECODING_FIELDS if k in config}:
            files[GENERATION] = older
    return {name: json.dumps(fields, indent=2) for name, fields in files.items()}


def _check(name: str, fields: Mapping[str, Any]) -> None:
    if name == _ADDED_TOKENS:
        check_fields(fields, dict.fromkeys(fields, WHOLE_NUMBER))
    elif name in (CONFIG, GENERATION):
        check_fields(fields, _SPECIAL_IDS | _SUPPRESSED)
    else:
        check_fields(fields, dict.fromkeys(_NAMED_TOKENS, _TOKEN.or_null()))
        kinds = {"added_tokens_decoder": OBJECT, "chat_template": _NAMED_TEMPLATES.or_null()}
        tokens = Kind(
            "a list of tokens", lambda v: _LIST.accepts(v) and all(map(_TOKEN.accepts, v))
        )
        check_fields(fields, {"extra_ids": whole_number_up_to(limits.VOCABULARY.most)})
        check_fields(fields, {**kinds, "additional_special_tokens": tokens.or_null()})
        for number, token in fields.get("added_tokens_decoder", {}).items():
            within = f"added_tokens_decoder.{int(number)}"
            check_fields({within: token}, {within: OBJECT})
            check_fields(token, {"content": TEXT}, f"{within}.", required=True)
            check_fields(token, _FLAGS, f"{within}.")

"""Reads a model's generation_config.json as options of decoding, with transformers' meanings.

The file's start, end, forced first and suppressed tokens are a part of the model's `Layers`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mtf_model.errors import UsageError, check_flag
from mtf_model.generate.sampling_params import OPTIONS
from mtf_model.io.messages import log, quoted
from mtf_model.loader.spec import ModelSpec
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.tokenizer_settings import GENERATION, generation_config_of, settings_of
from mtf_model.tokenizers.vocabularies import EOS_ID

# Of the options that the file can give, a decoding loop in a graph lacks these.
FOR_THE_ENGINE = ("stop", "bad_words_ids")

_SAME_NAMES = (
    *("length_penalty", "early_stopping", "temperature", "top_k", "top_p", "min_p"),
    *("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size"),
)
# For each field that applies, its option's name here, and its check.
_FIELDS: Mapping[str, tuple[str, Callable[[str, Any], Any]]] = {
    "num_beams": ("beam_size", OPTIONS["beam_size"].check),
    "do_sample": ("do_sample", check_flag),
    **{name: (name, OPTIONS[name].check) for name in _SAME_NAMES},
    "min_length": ("min_length", OPTIONS["min_new_tokens"].check),
    "max_length": ("max_length", OPTIONS["max_new_tokens"].check),
    "max_new_tokens": ("max_decode_length", OPTIONS["max_new_tokens"].check),
    "stop_strings": ("stop", OPTIONS["stop"].check),
    "forced_eos_token_id": ("forces_end", lambda *_: True),
    "renormalize_logits": ("renormalize_logits", check_flag),
}
LENGTHS = ("min_length", "max_length", "min_new_tokens", "max_new_tokens")
# Older files spell out transformers' defaults, which ask for nothing.
_ASKS_NOTHING = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "temperature", "top_p"), 1),
    **dict.fromkeys(("do_sample", "early_stopping", "renormalize_logits"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "min_p"), 0),
}
_DEFAULT_MAX_LENGTH = 20
_TOP_K = 50
# The fields that change transformers' output and not ours, each with the value that does nothing.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h"), 0),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "force_words_ids"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size"), 0),
    "num_beam_groups": 1,
}

warn_once = functools.cache(log.warning)


def fields_of(spec: ModelSpec) -> dict[str, Any]:
    """Returns the fields that are set. Fine-tuning here drops the lengths of a model's source."""
    fields = generation_config_of(spec.vocabularies.targets)
    if fields.get("max_length") == _DEFAULT_MAX_LENGTH:
        del fields["max_length"]
    dropped = LENGTHS if spec.history.is_trained else ()
    return {n: value for n, value in fields.items() if value is not None and n not in dropped}


def params_of(spec: ModelSpec) -> dict[str, Any]:
    """Returns the options that the file gives, and warns of each field that cannot apply."""
    fields = fields_of(spec)
    has_a_loop = not spec.settings.predict_fn and spec.network.model_type != "aligned"
    if not has_a_loop or not generation_config_of(spec.vocabularies.targets):
        return {}
    params: dict[str, Any] = {}
    for field, (name, check) in _FIELDS.items():
        if field in fields and fields[field] != _ASKS_NOTHING.get(field):
            try:
                params[name] = check(field, fields[field])
            except UsageError as error:
                warn_once(f"A field of the model's {GENERATION} is not applied: {error}")
    params.setdefault("length_penalty", 1.0)
    if params.get("do_sample"):
        params.setdefault("top_k", _TOP_K)
    for total, new in (("min_length", "min_new_tokens"), ("max_length", "max_decode_length")):
        if new in params:
            params.pop(total, None)
    if words := _bad_words(spec):
        params["bad_words_ids"] = words

    lacking = [
        n for n, neutral in _NOT_IMPLEMENTED.items() if fields.get(n) not in (None, [], neutral)
    ]
    if params.get("do_sample") and "beam_size" in params:
        lacking.append("do_sample")  # transformers would sample within its beam search.
    if lacking:
        shown = ", ".join(f"{name}={quoted(fields[name])}" for name in lacking)
        warn_once(f"The model's {GENERATION} asks for {shown}, which decoding here leaves out.")
    return params


def _bad_words(spec: ModelSpec) -> list[list[int]]:
    """Returns the file's bad words in the model's ids, less those that its `Layers` suppress."""
    vocabulary = spec.vocabularies.targets
    is_renumbered = isinstance(vocabulary, ByteLevelVocabulary)
    ours = vocabulary.our_ids if is_renumbered else range(vocabulary.vocab_size)
    listed = generation_config_of(vocabulary).get("bad_words_ids") or []
    words = [[n] for n in settings_of(vocabulary).suppressed_ids]
    words += [word for word in listed if isinstance(word, list) and len(word) > 1]
    words = [[int(ours[n]) for n in ids] for ids in words if all(0 <= n < len(ours) for n in ids)]
    handled = {EOS_ID, *spec.network.options[-1].suppressed_tokens}
    return [ids for ids in words if len(ids) > 1 or ids[0] not in handled]

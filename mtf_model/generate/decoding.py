"""Chooses the value of each decoding option that a call leaves out. No other place does.

Each option comes from the first source that has it: the call, a server's flags, gin, the model's
generation_config.json, and then a constant. An option that conflicts with an earlier source's is
passed over, so a call that samples is never refused because the model asks for beams.
"""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from mtf_model import limits
from mtf_model.backends import hosts
from mtf_model.config import selectors
from mtf_model.errors import UsageError
from mtf_model.generate import generation_config
from mtf_model.generate.sampling_params import (
    NOT_WITH_A_PATTERN,
    NOT_WITH_SENTENCES,
    PATTERNS,
    SamplingParams,
    checked,
)
from mtf_model.io.messages import quoted
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.beam import Ranking
from mtf_model.models.decoding.output_rules import OutputRules
from mtf_model.tokenizers.tokenizer_settings import GENERATION

_ALPHA = 0.6
# MBR needs samples that are all plausible. This cuts the tail, much as epsilon sampling does.
_MBR_SAMPLING = {"min_p": 0.1}
# Past these, sampling is greedy or uniform already, and float32 would overflow or lose its masks.
_EPSILON, _MAX_TEMPERATURE = 1e-12, 1e6
_NAMES_IN_GIN = {
    "beam_size": "beam_size",
    "temperature": "temperature",
    "top_k": "sampling_keep_top_k",
    "alpha": "alpha",
}
_FILTERS = ("top_k", "top_p", "min_p")
_OF_MBR = ("mbr", "mbr_utility")
_OF_SAMPLING = ("mbr", "do_sample", "temperature", *_FILTERS)
_OF_BEAMS = ("alpha", "length_penalty", "early_stopping")
_OF_A_LOOP = ("max_new_tokens", "min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")
# Unlike a call's max_new_tokens, the last two give way to an output that needs more room.
_LIMITS = ("max_new_tokens", "max_decode_length", "max_length")


def choose_decoding(
    spec: ModelSpec,
    defaults: Mapping[str, Any] | None = None,
    samples_unasked: bool = True,
    **given: Any,
) -> SamplingParams:
    """Checks a call's options, and chooses those that it leaves out.

    Args:
        spec: The model.
        defaults: Options that rank just below the call's, as a server's flags do.
        samples_unasked: Whether the model's `do_sample` applies. It does not in an evaluation.
        **given: Options of `GenerateParams`. One that is None is left out.
    """
    spec.network.check_has_decoder("generate text")
    given = checked(given)
    sources = {"the server's flags": checked(defaults or {}), "gin": _bound_in_gin(spec)}
    merged = _MergedOptions(spec, given, sources, samples_unasked)
    outputs = given.get("num_return_sequences", 1)
    may_sample = given.get("temperature") != 0 and given.get("beam_size", 1) == 1
    if outputs > merged.beam_size and not _samples(merged.options) and may_sample:
        merged = _MergedOptions(spec, {**given, "do_sample": True}, sources, samples_unasked)
    options, beams = merged.options, merged.beam_size
    _check(spec, given, options, beams)

    if (seed := options.pop("seed", spec.settings.seed)) is None:
        seed = hosts.broadcast("seed", lambda: secrets.randbelow(limits.MAX_SEED))
    options.pop("draft", None)
    temperature = options.get("temperature", 1.0) if _samples(options) else 0.0
    rules, limit = _rules_and_limit(spec, options)
    as_transformers = "length_penalty" in options
    return SamplingParams(
        ranking=Ranking(
            beam_size=beams,
            n_best=options.get("n_best", 1 if temperature else outputs),
            exponent=options["length_penalty"] if as_transformers else options.get("alpha", _ALPHA),
            as_transformers=as_transformers,
            early_stopping=options.get("early_stopping", False),
        ),
        temperature=temperature and min(max(temperature, _EPSILON), _MAX_TEMPERATURE),
        top_k=(options.get("top_k") or None) if temperature else None,
        top_p=max(options.get("top_p", 1.0), _EPSILON) if temperature else 1.0,
        min_p=options.get("min_p", 0.0) if temperature else 0.0,
        seed=seed,
        limit=limit,
        rules=rules,
        options=options,
        summary=merged.summary(limit),
    )


class _MergedOptions:
    """Merges the sources of options, from the call down to the model's generation_config.json."""

    def __init__(
        self,
        spec: ModelSpec,
        given: Mapping[str, Any],
        sources: Mapping[str, Mapping[str, Any]],
        samples_unasked: bool,
    ) -> None:
        self.options = dict(given)
        self._taken: dict[str, list[str]] = {}
        for source, offered in sources.items():
            self._take(source, offered)
        own = generation_config.params_of(spec)
        sampling = {name: own.pop(name) for name in _OF_SAMPLING if name in own}
        self._take(GENERATION, own)
        if _samples(self.options) or (samples_unasked and sampling.get("do_sample")):
            self._take(GENERATION, sampling)
        if "mbr" in self.options and self.options.keys().isdisjoint(_FILTERS):
            self._take("MBR's defaults", _MBR_SAMPLING)
        if "beam_size" not in given and self.beam_size > 1:
            self.options["beam_size"] = max(self.beam_size, given.get("n_best", 1))

    @property
    def beam_size(self) -> int:
        return int(self.options.get("beam_size", 1))

    def _take(self, source: str, offered: Mapping[str, Any]) -> None:
        passed_over = {*self.options, *_overruled_by(self.options)}
        if _samples(self.options) and offered.get("temperature") == 0:
            passed_over.add("temperature")
        taken = {name: value for name, value in offered.items() if name not in passed_over}
        self.options.update(taken)
        self._taken.setdefault(source, []).extend(taken)

    def summary(self, limit: int) -> str:
        options, samples = self.options, _samples(self.options)
        way = "by beam search" if self.beam_size > 1 else "by sampling" if samples else "greedily"
        if "mbr" in options:
            way = f"by MBR among {options['mbr']} samples"
        unused = {"draft", *_OF_MBR, "bad_words_ids", *(() if self.beam_size > 1 else _OF_BEAMS)}
        parts = [f"Decoding {way}"]
        for source, names in self._taken.items():
            if shown := [f"{n}={quoted(options[n])}" for n in names if n not in unused]:
                parts.append(f"with {', '.join(shown)} from {source}")
        if options.keys().isdisjoint(_LIMITS):
            parts.append(f"for up to {limit:,} tokens")
        return f"{', '.join(parts)}."


def _samples(options: Mapping[str, Any]) -> bool:
    """Returns whether options ask for sampling. With no temperature, any of its filters does."""
    if "temperature" in options:
        return bool(options["temperature"])
    filters = options.get("top_k") or options.get("top_p", 1) < 1 or options.get("min_p")
    return bool(options.get("do_sample") or "mbr" in options or filters)


def _overruled_by(options: Mapping[str, Any]) -> set[str]:
    """Returns the options of later sources that would conflict with those chosen so far."""
    names = set[str]()
    if _samples(options) or options.get("stream") or "draft" in options:
        names.add("beam_size")
    if options.get("beam_size", 1) > 1 or options.get("temperature") == 0:
        names.update(_OF_SAMPLING, _OF_MBR)
    if options.get("num_return_sequences", 1) > 1:
        names.update(_OF_MBR)
    if not options.keys().isdisjoint(NOT_WITH_SENTENCES):
        names.add("split_inputs")
    if options.get("split_inputs") == "sentences":
        names.update(NOT_WITH_SENTENCES)
    if "alpha" in options:  # The two searches mean different things by early_stopping.
        names.update(_OF_BEAMS)
    if "length_penalty" in options:
        names.add("alpha")
    if "min_new_tokens" in options:
        names.add("min_length")
    if not options.keys().isdisjoint(_LIMITS):
        names.update(_LIMITS)
    if not options.keys().isdisjoint(PATTERNS):
        names.update(PATTERNS, NOT_WITH_A_PATTERN)
        names.update(("min_length", "forces_end", "bad_words_ids", "renormalize_logits"))
    return names


def _bound_in_gin(spec: ModelSpec) -> dict[str, Any]:
    """Returns what gin binds for Mesh TensorFlow's own decoding functions."""
    has_encoder = spec.network.model_type == "bitransformer"
    functions = (selectors.DECODE,) if has_encoder else (selectors.DECODE, selectors.SAMPLE)
    take, bound = spec.network.bindings.take, dict[str, Any]()
    for function in functions:
        for name, parameter in _NAMES_IN_GIN.items():
            bound[name] = take(function, parameter, bound.get(name))
    bound = checked(bound)
    parameter = "max_decode_length" if has_encoder else "max_steps"
    if longest := take(functions[-1], parameter):
        name = f"{functions[-1]}.{parameter}"
        bound["max_decode_length"] = limits.LENGTH.whole_number(name, longest)
    return bound


def _rules_and_limit(spec: ModelSpec, options: Mapping[str, Any]) -> tuple[OutputRules, int]:
    """Returns the rules, and the most tokens in an output."""
    # transformers' min_length and max_length count the token that the decoder starts from.
    start = int(spec.network.options[-1].attend_to_start)
    fewest, total = options.get("min_new_tokens", 0), max(0, options.get("max_length", 0) - start)
    usual = options.get("max_decode_length", spec.plan.lengths.targets)
    if spec.network.continues_prompts:
        usual = max(usual, total)
    elif total:
        usual, total = total, 0
    forces_end = options.get("forces_end", False)
    limit = options.get("max_new_tokens", max(usual, fewest + forces_end))
    rules = OutputRules(
        min_new_tokens=min(fewest, limit),
        min_length=max(0, options.get("min_length", 0) - start),
        max_length=total,
        context=spec.plan.lengths.context if spec.network.continues_prompts else None,
        forces_end=forces_end,
        repetition_penalty=options.get("repetition_penalty", 1.0),
        no_repeat_ngram_size=options.get("no_repeat_ngram_size", 0),
        renormalizes=options.get("renormalize_logits", False),
    )
    return rules, limit


def _check(
    spec: ModelSpec, given: Mapping[str, Any], options: Mapping[str, Any], beams: int
) -> None:
    """Refuses options that conflict. `given` has the call's own, and `options` has them all."""
    shown = functools.partial(_shown, options)
    if beams > 1 and _samples(options):
        raise UsageError(
            f"beam_size={beams} searches and {shown(*_OF_SAMPLING)} samples. Give one of them."
        )
    if "mbr" in options and not _samples(options):
        raise UsageError(f"{shown('mbr')} needs samples that differ. Give a temperature above 0.")
    if "mbr" in options and options.get("num_return_sequences", 1) > 1:
        raise UsageError(
            f"{shown('mbr')} chooses one output, and {shown('num_return_sequences')} asks for "
            "several. Give one of them."
        )
    if "mbr_utility" in options and "mbr" not in options:
        raise UsageError("mbr_utility applies only with mbr. Give a number of samples, such as 16.")
    if options.get("split_inputs") == "sentences" and options.keys() & set(NOT_WITH_SENTENCES):
        raise UsageError(
            f"{next(name for name in NOT_WITH_SENTENCES if name in options)} applies to a whole "
            "output, and split_inputs='sentences' decodes each sentence alone. Give one of them."
        )
    if "alpha" in options and "length_penalty" in options:
        raise UsageError(
            f"{shown('alpha')} and {shown('length_penalty')} are two forms of length penalty. "
            "Give one of them."
        )
    if options.get("n_best", 1) > beams:
        raise UsageError(
            f"{shown('n_best')} is more than beam_size={beams} can find. Raise beam_size."
        )
    if "n_best" in options and "num_return_sequences" in options:
        raise UsageError("n_best and num_return_sequences both count the outputs. Give one.")
    if (count := options.get("num_return_sequences", 1)) > beams and not _samples(options):
        raise UsageError(
            f"num_return_sequences={count} needs outputs that differ. Give a temperature to "
            f"sample them, or a beam_size of at least {count}."
        )
    if beams == 1 and (names := [n for n in _OF_BEAMS if given.get(n, False) is not False]):
        raise UsageError(f"{shown(*names)} applies only to beam search. Give a beam_size.")
    if (fewest := given.get("min_new_tokens", 0)) > options.get("max_new_tokens", fewest):
        raise UsageError(
            f"min_new_tokens={fewest} needs {fewest} tokens, and {shown('max_new_tokens')}. "
            "Raise that."
        )
    # A stop bars no token. It may end a regex's or a schema's match early, as in OpenAI's API.
    allowed = () if options.get("choices") else ("stop",)
    clashing = [n for n in (*PATTERNS, *NOT_WITH_A_PATTERN) if options.get(n) and n not in allowed]
    if len(clashing) > 1 and clashing[0] in PATTERNS:
        raise UsageError(
            f"{clashing[0]} says what the whole output is, so {clashing[1]} cannot apply too. "
            "Give one of them."
        )
    if spec.settings.predict_fn and (beams > 1 or _samples(options)):
        raise UsageError(
            f"{shown('beam_size') if beams > 1 else shown(*_OF_SAMPLING)} cannot apply, since "
            "predict_fn does the decoding. Leave it out, and pass it to model.decode inside "
            "predict_fn."
        )
    if (spec.settings.predict_fn or spec.network.model_type == "aligned") and (
        names := [name for name in _OF_A_LOOP if given.get(name)]
    ):
        reason = "predict_fn does the decoding"
        if not spec.settings.predict_fn:
            reason = "model_type='aligned' writes all its labels at once"
        raise UsageError(f"{names[0]} cannot apply, since {reason}. Leave it out.")


def _shown(options: Mapping[str, Any], *names: str) -> str:
    """Returns the first of the named options that has a value, as `name=value`."""
    return next(f"{name}={options[name]!r}" for name in names if name in options)

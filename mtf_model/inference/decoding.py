"""How to decode: greedily, by beam search or by sampling."""

import dataclasses
import secrets
from typing import Any

from mtf_model.assembly.spec import ModelSpec
from mtf_model.config import selectors
from mtf_model.errors import UsageError, check_flag, is_number
from mtf_model.graph.decoding.beam import BeamSearch
from mtf_model.graph.decoding.decode import Decode, UserPrediction
from mtf_model.graph.decoding.sampling import Sampler
from mtf_model.plan import checks, limits
from mtf_model.runtime import hosts

_DEFAULTS = {
    "beam_size": 1,
    "temperature": 0.0,
    "top_k": -1,
    "top_p": 1.0,
    "alpha": 0.6,
    "n_best": 1,
}
# Past these, sampling is greedy or uniform already, and float32 would overflow or lose its masks.
_LEAST, _HOTTEST = 1e-12, 1e6
_NAMES_IN_GIN = {
    "beam_size": "beam_size",
    "temperature": "temperature",
    "top_k": "sampling_keep_top_k",
    "alpha": "alpha",
}


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The options of `MtfModel.generate`, checked, and `limit`, the most tokens in an output."""

    beam_size: int
    n_best: int
    alpha: float
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    limit: int
    early_stopping: bool = False

    def program(self, spec: ModelSpec, steps: int) -> BeamSearch | Decode | UserPrediction:
        """Returns the program that decodes in this way, for at most `steps` tokens."""
        if predict_fn := spec.settings.predict_fn:
            return UserPrediction(spec.network, predict_fn, "outputs")
        if self.beam_size > 1:
            options = (self.beam_size, self.n_best, self.alpha, self.early_stopping)
            return BeamSearch(spec.network, steps, self.limit, *options)
        return Decode(spec.network, steps, self.sampler)

    @property
    def sampler(self) -> Sampler | None:
        return Sampler(self.top_k, self.top_p < 1) if self.temperature else None


def choose_decoding(spec: ModelSpec, **given: Any) -> Decoding:
    """Takes each option from `given` if it is not None, then from gin, and else its default."""
    given = {name: value for name, value in given.items() if value is not None}
    bindings, settings = spec.network.bindings, spec.settings
    has_encoder = spec.network.model_type == "bitransformer"
    sources = (selectors.DECODE,) if has_encoder else (selectors.DECODE, selectors.SAMPLE)
    options = dict(_DEFAULTS)
    for selector in sources:
        for name, parameter in _NAMES_IN_GIN.items():
            options[name] = bindings.take(selector, parameter, options[name])
    options.update(given)
    name_of_longest = "max_decode_length" if has_encoder else "max_steps"
    longest = bindings.take(sources[-1], name_of_longest) or spec.plan.lengths.targets
    top_k = options["top_k"]

    if (seed := given.get("seed", settings.seed)) is None:
        seed = hosts.decide("seed", lambda: secrets.randbelow(checks.MAX_SEED))
    decoding = Decoding(
        beam_size=limits.BEAMS.whole_number("beam_size", options["beam_size"]),
        n_best=limits.BEAMS.whole_number("n_best", options["n_best"]),
        alpha=_not_negative("alpha", options["alpha"]),
        temperature=_not_negative("temperature", options["temperature"]),
        top_k=None if top_k == -1 else limits.VOCABULARY.whole_number("top_k", top_k),
        top_p=_not_negative("top_p", options["top_p"]),
        seed=checks.seed("seed", seed),
        limit=limits.LENGTH.whole_number(f"{sources[-1]}.{name_of_longest}", longest),
        early_stopping=check_flag("early_stopping", given.get("early_stopping", False)),
    )
    _check(decoding, has_predict_fn=settings.predict_fn is not None, alpha_given="alpha" in given)
    temperature = decoding.temperature and min(max(decoding.temperature, _LEAST), _HOTTEST)
    return dataclasses.replace(decoding, temperature=temperature, top_p=max(decoding.top_p, _LEAST))


def _not_negative(name: str, value: Any) -> float:
    if not is_number(value) or value < 0:
        raise UsageError(f"{name}={value!r} must be a number, 0 or more.")
    return float(value)


def _check(decoding: Decoding, has_predict_fn: bool, alpha_given: bool) -> None:
    beams, temperature = decoding.beam_size, decoding.temperature
    limits.ALPHA.check("alpha", decoding.alpha)
    if not 0 < decoding.top_p <= 1:
        raise UsageError(f"top_p={decoding.top_p} must be above 0 and at most 1.")
    if beams > 1 and temperature:
        raise UsageError(
            f"beam_size={beams} searches and temperature={temperature} samples. Give one of them."
        )
    if decoding.n_best > beams:
        raise UsageError(
            f"n_best={decoding.n_best} is more than beam_size={beams} can find. Raise beam_size."
        )
    if not temperature and (decoding.top_k or decoding.top_p < 1):
        given = f"top_k={decoding.top_k}" if decoding.top_k else f"top_p={decoding.top_p}"
        raise UsageError(f"{given} applies only to sampling. Give a temperature too, such as 1.0.")
    if alpha_given and beams == 1:
        raise UsageError(f"alpha={decoding.alpha} applies only to beam search. Give a beam_size.")
    if decoding.early_stopping and beams == 1:
        raise UsageError("early_stopping=True applies only to beam search. Give a beam_size.")
    if has_predict_fn and (beams > 1 or temperature):
        raise UsageError(
            f"beam_size={beams} and temperature={temperature} cannot apply, since predict_fn does "
            "the decoding. Leave them out, and pass them to model.decode inside predict_fn."
        )

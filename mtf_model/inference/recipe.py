"""All that one call asks of decoding: the search, the controls, and the form of the results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.errors import UsageError, check_flag
from mtf_model.graph.decoding.beam import length_penalty
from mtf_model.inference import engine
from mtf_model.inference.controls import options
from mtf_model.inference.controls.steering import Steering
from mtf_model.inference.decoding import Decoding, choose_decoding
from mtf_model.inference.hypotheses import Hypothesis, HypothesisWithTokens, Token
from mtf_model.plan import limits
from mtf_model.vocabulary.spelling import Spelling, spelling_of

_OF_THE_SEARCH = (
    *("beam_size", "n_best", "alpha", "early_stopping"),
    *("temperature", "top_k", "top_p", "seed"),
)
_ALTERNATIVES = limits.Limit(engine.MOST_LOG_PROBS, "alternatives to a token")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Makes the engine's requests for a prompt, and a user's results from their outputs.

    Attributes:
        samples: The requests for each prompt.
        is_a_list: Whether each prompt gets a list of results, and not just one.
        is_scored: Whether a result is a `Hypothesis`, and not just its text.
        logprobs: If a result has its tokens, the number of alternatives to each.
        spelling: The tokens' bytes, if a result has its tokens.
    """

    decoding: Decoding
    steering: Steering
    samples: int = 1
    is_a_list: bool = False
    is_scored: bool = False
    logprobs: int | None = None
    spelling: Spelling | None = None
    streams: bool = False
    draft: LoadedModel | None = None

    def requests(self, prompt: np.ndarray, place: int) -> list[engine.Request]:
        """A prompt's first sample is the same, however many there are."""
        needs_scores = self.is_scored and self.decoding.beam_size == 1
        first = engine.Request(
            inputs=prompt,
            decoding=self.decoding,
            draw_key=(place,),
            constraint=self.steering.constraint(prompt),
            repetition_penalty=self.steering.controls.get("repetition_penalty", 1.0),
            log_probs=0 if needs_scores and self.logprobs is None else self.logprobs,
            streams=self.streams,
        )
        others = (dataclasses.replace(first, draw_key=(place, n)) for n in range(1, self.samples))
        return [first, *others]

    def result(self, outputs: Sequence[engine.Output]) -> Any:
        """Returns what a user gets for one prompt, from the outputs of all its requests."""
        results = [
            self._hypothesis(output) if self.is_scored else self.steering.text(output.ids)
            for output in outputs
        ]
        return results if self.is_a_list else results[0]

    def tokens(self, output: engine.Output, start: int = 0) -> tuple[Token, ...]:
        """Returns an output's tokens, from the one at `start`."""
        spelling = self.spelling
        assert spelling is not None
        assert output.log_probs is not None

        def token(id: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> Token:
            text = spelling[id].decode(errors="replace")
            return Token(int(id), text, float(logprob), tuple(token(*pair) for pair in top))

        return tuple(
            token(output.ids[n], output.log_probs[n], output.top[n] if output.top else ())
            for n in range(start, len(output.log_probs))
        )

    def _hypothesis(self, output: engine.Output) -> Hypothesis:
        assert output.score is not None
        text, score = self.steering.text(output.ids), output.score
        normalized = score / length_penalty(len(output.ids), self.decoding.alpha)
        if self.logprobs is None:
            return Hypothesis(text, score, normalized)
        return HypothesisWithTokens(text, score, normalized, self.tokens(output))


def choose_recipe(
    model: LoadedModel,
    *,
    num_return_sequences: int | None = None,
    return_scores: bool = False,
    logprobs: int | None = None,
    stream: bool = False,
    draft: LoadedModel | None = None,
    usual_limit: int | None = None,
    **given: Any,
) -> Recipe:
    """Checks the keywords of `MtfModel.generate`, against each other and against the model.

    `usual_limit` replaces the model's own default for `max_new_tokens`.
    """
    spec = model.spec
    search = {name: given.pop(name) for name in _OF_THE_SEARCH if name in given}
    controls = options.checked(given)
    decoding = choose_decoding(spec, **search)
    is_ranked, samples = search.get("n_best") is not None, 1
    if num_return_sequences is not None:
        decoding, samples = _with_several_outputs(decoding, num_return_sequences, is_ranked)
    spelling = None
    if logprobs is not None:
        logprobs = _ALTERNATIVES.whole_number("logprobs", logprobs, minimum=0)
        spelling = spelling_of(spec.vocabularies.targets, "logprobs")
    uses = {
        "num_return_sequences": samples > 1,
        "logprobs": logprobs is not None,
        "draft": draft is not None,
        "stream": check_flag("stream", stream),
    }
    _check_the_path(model, [*controls, *(name for name, is_used in uses.items() if is_used)])
    if stream and decoding.beam_size > 1:
        raise UsageError(
            f"stream cannot apply with beam_size={decoding.beam_size}, since the best beam is "
            "known only at the end. Leave out one of them."
        )
    steering = Steering(spec, controls, usual_limit or decoding.limit)
    return Recipe(
        decoding=dataclasses.replace(decoding, limit=len(steering.prefix) + steering.new_tokens),
        steering=steering,
        samples=samples,
        is_a_list=is_ranked or num_return_sequences is not None,
        is_scored=is_ranked or bool(return_scores) or logprobs is not None,
        logprobs=logprobs,
        spelling=spelling,
        streams=stream,
        draft=draft,
    )


def _with_several_outputs(decoding: Decoding, given: Any, is_ranked: bool) -> tuple[Decoding, int]:
    """Returns how to decode for `num_return_sequences`, and how many times."""
    count = limits.SAMPLES.whole_number("num_return_sequences", given)
    if is_ranked:
        raise UsageError("n_best and num_return_sequences both count the outputs. Give one.")
    if decoding.temperature:
        return decoding, count
    if count > decoding.beam_size:
        raise UsageError(
            f"num_return_sequences={count} needs outputs that differ. Give a temperature to "
            f"sample them, or a beam_size of at least {count}."
        )
    return dataclasses.replace(decoding, n_best=count), 1


def _check_the_path(model: LoadedModel, used: list[str]) -> None:
    """Refuses what only the engine can do, for a model that is decoded inside its graph."""
    has_a_limit = model.spec.network.model_type != "aligned" and not model.spec.settings.predict_fn
    lacking = [name for name in used if name != "max_new_tokens" or not has_a_limit]
    if lacking and (reason := engine.why_no_engine(model)):
        raise UsageError(f"{lacking[0]} cannot apply, since {reason}. Leave it out.")

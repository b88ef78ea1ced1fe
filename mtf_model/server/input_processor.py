"""Checks and tokenizes the body of a request, so that a bad one is refused before it is batched."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model import limits
from mtf_model.data import templating
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.errors import UsageError
from mtf_model.generate.outputs import Output, RequestOutput
from mtf_model.generate.request import Request
from mtf_model.generate.request_processor import RequestProcessor, request_processor_for
from mtf_model.io.messages import quoted
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.score.scorer import Scorer, pair_up
from mtf_model.server import options
from mtf_model.server.protocol import ChatBody, CompletionBody, GenerationBody, ScoreBody
from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens

# Scoring holds up the engine's streams for about this many tokens at a time.
_TOKENS_SCORED_AT_ONCE = 2048

# Scores some of a request's pairs on the engine's thread, and returns them by their places.
ScoringJob = Callable[[], Mapping[int, RequestOutput]]


@dataclasses.dataclass(frozen=True)
class ProcessedRequest:
    """An HTTP request's work, which is `requests` for the engine or `jobs` for the scorer.

    Attributes:
        parts: The number of those requests, or of the pairs that the jobs score.
        prompt_tokens: Each prompt counts once, however often it is sampled.
        joins: For each request, whether its output continues the text of its prompt.
    """

    parts: int
    prompt_tokens: int
    processor: RequestProcessor
    requests: Sequence[Request] = ()
    joins: Sequence[bool] = ()
    jobs: Sequence[ScoringJob] = ()

    @property
    def sequences(self) -> int:
        return self.parts * (self.processor.params.beam_size if self.requests else 1)


class InputProcessor:
    """Makes a `ProcessedRequest` of a body, in any thread. `defaults` are keywords of `generate`.

    Attributes:
        default: The `RequestProcessor` of a request that gives no option.
        max_model_len: The most tokens in a prompt, with its output where the two share a context.
        max_new_tokens: The most tokens that a request may ask for.
    """

    def __init__(self, model: LoadedModel, defaults: Mapping[str, Any]) -> None:
        spec, lengths = model.spec, model.spec.plan.lengths
        self._model, self._defaults, self._lengths = model, defaults, lengths
        self._templates = spec.history.templates
        # Each request gets a seed of its own, or else every client would get the same sample.
        self._seeds = random.Random(defaults.get("seed", spec.settings.seed))
        self.default = request_processor_for(model, **defaults)
        self.max_model_len = lengths.context or lengths.inputs
        options.BEAMS.check("beam_size", self.default.params.beam_size)
        self.max_new_tokens = self.default.logits_processors.new_tokens
        if "max_new_tokens" not in defaults:
            self.max_new_tokens = max(self.max_new_tokens, lengths.max_targets or lengths.targets)

    def completion(self, body: CompletionBody) -> ProcessedRequest:
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        if not prompts:
            raise UsageError("prompt is an empty list. Give a text, or several.")
        options.SEQUENCES.check_total("prompt", len(prompts))
        return self._generation(self._filled(prompts, body.template), body)

    def chat(self, body: ChatBody) -> ProcessedRequest:
        self._check_template(body.template)
        conversation, vocabularies = Conversation.of(body.messages), self._model.spec.vocabularies
        prompt = templating.chat_prompt(self._templates, conversation, vocabularies, body.template)
        return self._generation([prompt], body)

    def score(self, body: ScoreBody) -> ProcessedRequest:
        spec = self._model.spec
        inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        targets = [body.targets] if isinstance(body.targets, str) else body.targets
        if inputs is None and spec.network.model_type != "lm":
            raise UsageError("inputs is missing, and this model scores targets given inputs.")
        options.SEQUENCES.check_total("targets", max(len(targets), len(inputs or ())))
        if not targets:
            raise UsageError("targets is an empty list. Give a text, or several.")
        self._check_template(body.template)
        reading = ReadOptions(template="" if body.template is False else body.template)
        pairs = pair_up(*templating.pairs_with(self._templates, inputs, targets, reading))
        scorer = Scorer(self._model, shows_progress=False)
        examples, prompt_tokens = [scorer.encode(*pair) for pair in pairs], 0
        for (text, _), example in zip(pairs, examples, strict=True):
            self._check_output(len(example["targets"]))
            if text is not None:
                prompt_tokens += len(self._checked_prompt(text, example, len(example["targets"])))
        jobs = [functools.partial(_scored, scorer, batch) for batch in _in_batches(examples)]
        return ProcessedRequest(len(examples), prompt_tokens, self.default, jobs=jobs)

    def _generation(self, texts: Sequence[Any], body: GenerationBody) -> ProcessedRequest:
        given = {"seed": self._seeds.randrange(limits.MAX_SEED), **body.keywords()}
        processor = request_processor_for(self._model, self._defaults, **given)
        params = processor.params
        options.BEAMS.check("beam_size", params.beam_size)
        options.SEQUENCES.check_total(
            "prompts times n times beam_size", len(texts) * processor.samples * params.beam_size
        )
        self._check_output(
            max(processor.logits_processors.new_tokens, len(processor.logits_processors.prefix))
        )
        encode, needed = (
            Tokenizer(self._model.spec.vocabularies).encode,
            processor.logits_processors.needed,
        )
        prompts = [self._checked_prompt(text, encode(text, None), needed) for text in texts]
        requests = [r for place, ids in enumerate(prompts) for r in processor.requests(ids, place)]
        joins = [processor.joins(text) for text in texts for _ in range(processor.samples)]
        return ProcessedRequest(len(requests), sum(map(len, prompts)), processor, requests, joins)

    def _filled(self, prompts: Sequence[Any], template: Any) -> list[str]:
        self._check_template(template)
        return templating.prompts_with(self._templates, prompts, template)

    def _check_template(self, template: Any) -> None:
        if template and template not in self._templates:
            raise UsageError(
                f"template={quoted(template)} is not one of this model's, which are "
                f"{list(self._templates)}. Name one, or give false and the whole text."
            )

    def _checked_prompt(self, text: Any, tokens: Tokens, new_tokens: int) -> np.ndarray:
        """Returns a prompt's ids. One that is too long is refused, since no client sees a log."""
        spec, ids, context = self._model.spec, tokens["inputs"], self._lengths.context
        length = len(ids) - (spec.network.model_type == "lm")
        if length > (most := self._lengths.inputs):
            raise UsageError(
                f"The prompt {quoted(str(text))} has {length:,} tokens, and the limit is "
                f"{most:,}. Shorten it{self._or_raise('a longer --sequence_length', most)}."
            )
        if context and length + max(1, new_tokens) > context:
            raise UsageError(
                f"The prompt {quoted(str(text))} has {length:,} tokens, which leaves the output "
                f"too few of the model's {context:,} positions. Shorten it."
            )
        return spec.converter().shape({"inputs": ids})["inputs"]

    def _check_output(self, tokens: int) -> None:
        if tokens > (most := self.max_new_tokens):
            raise UsageError(
                f"The request needs room for {tokens:,} tokens of output, and the limit is "
                f"{most:,}. Ask for fewer{self._or_raise('a higher --max_new_tokens', most)}."
            )

    def _or_raise(self, flag: str, limit: int) -> str:
        """Returns advice to raise a limit, unless the model itself sets that limit."""
        positions = self._model.spec.max_positions
        return "" if positions and limit >= positions - 1 else f", or start the server with {flag}"


def _in_batches(examples: Sequence[Tokens]) -> Iterator[dict[int, Tokens]]:
    batch, tokens = dict[int, Tokens](), 0
    for place, example in enumerate(examples):
        batch[place], tokens = example, tokens + sum(map(len, example.values()))
        if tokens >= _TOKENS_SCORED_AT_ONCE or place == len(examples) - 1:
            yield batch
            batch, tokens = {}, 0


def _scored(scorer: Scorer, examples: Mapping[int, Tokens]) -> dict[int, RequestOutput]:
    found = zip(examples, scorer.token_log_probs(list(examples.values())), strict=True)
    return {
        place: RequestOutput(place, [Output([], sum(log_probs), log_probs)], True)
        for place, log_probs in found
    }

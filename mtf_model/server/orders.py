"""Turns the body of a request into work for the engine, or refuses it before it joins any other."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.checkpoint.templates_file import read_templates
from mtf_model.data.files.reading import Reading
from mtf_model.errors import UsageError
from mtf_model.graph.score import learned_positions
from mtf_model.inference import engine, scoring, templating
from mtf_model.inference.controls.constraints import Chosen
from mtf_model.inference.recipe import Recipe, choose_recipe
from mtf_model.plan import checks
from mtf_model.server import options
from mtf_model.server.protocol import ChatBody, CompletionBody, GenerationBody, ScoreBody
from mtf_model.system.quoting import quoted
from mtf_model.vocabulary.chat import chat_template_of
from mtf_model.vocabulary.tokenizing import Tokenizer


@dataclasses.dataclass(frozen=True)
class Order:
    """A request's work. `prompt_tokens` counts each prompt once, however often it is sampled."""

    requests: Sequence[engine.Request]
    recipe: Recipe
    prompt_tokens: int

    @property
    def sequences(self) -> int:
        return len(self.requests) * self.recipe.decoding.beam_size


class OrderTaker:
    """Any thread may call it. `defaults` are keywords of `generate`.

    Attributes:
        most_new_tokens: The most that a request may ask for.
    """

    def __init__(self, model: LoadedModel, model_dir: str, defaults: Mapping[str, Any]) -> None:
        self._model, self._defaults = model, defaults
        self._templates = read_templates(model_dir)
        self._chat = chat_template_of(model.spec.vocabularies.targets)
        self._positions = learned_positions(model.spec.network)
        usual = choose_recipe(model, **defaults)
        options.BEAMS.check("beam_size", usual.decoding.beam_size)
        self.most_new_tokens = usual.steering.new_tokens

    def completion(self, body: CompletionBody) -> Order:
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        if not prompts:
            raise UsageError("prompt is an empty list. Give a text, or several.")
        options.SEQUENCES.check_total("prompt", len(prompts))
        return self._generation(self._filled(prompts, body.template), body)

    def chat(self, body: ChatBody) -> Order:
        if self._chat:
            if body.template:
                raise UsageError("template cannot apply, since the model has a chat template.")
            return self._generation([self._chat.render(body.messages, True)], body)
        first, *others = body.messages
        if others or first.get("role") != "user" or not isinstance(first.get("content"), str):
            raise UsageError(
                "This model has no chat template, so messages must be one message of the role "
                "'user', whose content is a text. Send that, or use /v1/completions."
            )
        return self._generation(self._filled([first["content"]], body.template), body)

    def score(self, body: ScoreBody) -> Order:
        """Scores by forced decoding, which shares the batch and so compiles nothing."""
        spec = self._model.spec
        inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        targets = [body.targets] if isinstance(body.targets, str) else body.targets
        if inputs is None and spec.network.model_type != "lm":
            raise UsageError("inputs is missing, and this model scores targets given inputs.")
        options.SEQUENCES.check_total("targets", max(len(targets), len(inputs or ())))
        if not targets:
            raise UsageError("targets is an empty list. Give a text, or several.")
        self._check_template(body.template)
        reading = Reading(template="" if body.template is False else body.template)
        pairs = scoring.pair_up(*templating.pairs_with(self._templates, inputs, targets, reading))
        recipe = choose_recipe(self._model, beam_size=1, temperature=0, top_k=-1)
        requests = [self._forced(recipe, text or "", target) for text, target in pairs]
        return Order(requests, recipe, sum(len(request.inputs) for request in requests))

    def _generation(self, texts: Sequence[str], body: GenerationBody) -> Order:
        recipe = choose_recipe(
            self._model,
            self._defaults,
            **{"seed": secrets.randbelow(checks.MAX_SEED), **body.keywords()},
        )
        decoding = recipe.decoding
        options.BEAMS.check("beam_size", decoding.beam_size)
        options.SEQUENCES.check_total(
            "prompts times n times beam_size", len(texts) * recipe.samples * decoding.beam_size
        )
        self._check_output(max(recipe.steering.new_tokens, len(recipe.steering.prefix)))
        prompts = [self._prompt(text, recipe.steering.needed) for text in texts]
        requests = [r for place, ids in enumerate(prompts) for r in recipe.requests(ids, place)]
        return Order(requests, recipe, sum(map(len, prompts)))

    def _filled(self, prompts: Sequence[Any], template: Any) -> list[str]:
        self._check_template(template)
        return templating.prompts_with(self._templates, prompts, template)

    def _check_template(self, template: Any) -> None:
        if template and template not in self._templates:
            raise UsageError(
                f"template={quoted(template)} is not one of this model's, which are "
                f"{list(self._templates)}. Name one, or give false and the whole text."
            )

    def _prompt(self, text: str, new_tokens: int) -> np.ndarray:
        """Returns a prompt's ids. One that is too long is refused, since no client sees a log."""
        spec = self._model.spec
        ids = Tokenizer(spec.vocabularies).encode(text, None)["inputs"]
        length = len(ids) - (spec.network.model_type == "lm")
        most = spec.plan.lengths.inputs
        if length > most:
            raise UsageError(
                f"The prompt {quoted(text)} has {length:,} tokens, and the limit is {most:,}. "
                "Shorten it, or start the server with a longer --sequence_length."
            )
        shares_positions = self._positions and spec.network.continues_prompts
        if shares_positions and length + max(1, new_tokens) > (self._positions or 0):
            raise UsageError(
                f"The prompt {quoted(text)} has {length:,} tokens, which leaves the output too few "
                f"of the model's {self._positions:,} positions. Shorten it."
            )
        return spec.shaper().shape({"inputs": ids})["inputs"]

    def _check_output(self, tokens: int) -> None:
        if tokens > self.most_new_tokens:
            raise UsageError(
                f"The request needs room for {tokens:,} tokens of output, and the limit is "
                f"{self.most_new_tokens:,}. Ask for fewer, or start the server with a higher "
                "--max_new_tokens."
            )

    def _forced(self, recipe: Recipe, text: str, target: str) -> engine.Request:
        spec = self._model.spec
        steering, is_plain = recipe.steering, spec.network.model_type == "lm"
        # As in `score`, a plain language model's text has no end-of-sequence token.
        written = steering.ids("targets", target) if target.strip() or is_plain else ()
        ids = (*steering.opening, *written)
        count = len(ids) + (not is_plain)
        self._check_output(count)
        prompt = self._prompt(text, count)
        if not len(prompt) and not spec.network.scores_first_tokens:
            prompt, ids, count = np.array(ids[:1], np.int32), ids[1:], count - 1
        return engine.Request(
            inputs=prompt,
            decoding=dataclasses.replace(recipe.decoding, limit=count),
            constraint=Chosen.among([ids], spec.vocabularies.targets.vocab_size),
            log_probs=0,
        )

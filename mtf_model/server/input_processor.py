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
from mtf_model.data.files.saved_templates import with_saved_languages
from mtf_model.errors import UsageError
from mtf_model.generate.answers import Answer
from mtf_model.generate.encode import embeddings
from mtf_model.generate.request import Request
from mtf_model.generate.request_processor import RequestProcessor, request_processor_for
from mtf_model.io.messages import quoted
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.score.scorer import Scorer, pair_up
from mtf_model.server import options
from mtf_model.server.errors import FieldError
from mtf_model.server.protocol import (
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    RerankBody,
    ScoreBody,
    Templated,
)
from mtf_model.server.tool_calls import Tools, call_format
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.chat import Conversation, chat_template_of
from mtf_model.tokenizers.language_codes import NO_LANGUAGES, LanguagePair, column_in, in_languages
from mtf_model.tokenizers.token_ids import our_ids
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens

# Requests take turns at scoring and embedding, for about this many tokens at a time.
_TOKENS_IN_A_JOB = 2048
_TOO_LONG = "context_length_exceeded"

# Runs a forward pass over some of a request's examples, and returns a result for each.
Job = Callable[[], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Echo:
    """A prompt that its completions begin with: its text, and our ids for its tokens."""

    text: str
    ids: np.ndarray


@dataclasses.dataclass(frozen=True)
class ProcessedRequest:
    """An HTTP request's work: first any `jobs`, and then any `answers` for the engine.

    Attributes:
        prompt_tokens: Each prompt counts once, however often it is sampled.
        warnings: What the vocabulary lost of the texts.
        decoding: What made the `answers`, if there are any.
        joins: For each answer, whether its output continues the text of its prompt.
        echoes: One for each prompt, if they are asked for. The jobs then score their tokens.
        tools: What an answer may call.
    """

    prompt_tokens: int
    warnings: Sequence[str]
    decoding: RequestProcessor | None = None
    answers: Sequence[Answer] = ()
    joins: Sequence[bool] = ()
    jobs: Sequence[Job] = ()
    echoes: Sequence[Echo] = ()
    tools: Tools | None = None

    @property
    def requests(self) -> list[Request]:
        return [request for answer in self.answers for request in answer.requests]

    @property
    def processor(self) -> RequestProcessor:
        assert self.decoding is not None
        return self.decoding


class InputProcessor:
    """Makes a `ProcessedRequest` of a body, in any thread. `defaults` are keywords of `generate`.

    Attributes:
        default: The `RequestProcessor` of a request that gives no option, if there is a decoder.
        max_model_len: The most tokens in a prompt, with its output where the two share a context.
        max_new_tokens: The most tokens that a request may ask for.
    """

    def __init__(
        self,
        model: LoadedModel,
        defaults: Mapping[str, Any],
        languages: LanguagePair = NO_LANGUAGES,
    ) -> None:
        spec, lengths = model.spec, model.spec.plan.lengths
        self._model, self._defaults, self._lengths = model, defaults, lengths
        self._templates, self._vocabularies = spec.history.templates, spec.vocabularies
        self._is_lm, self._decoder = spec.network.model_type == "lm", spec.network.options[-1]
        # Each request gets a seed of its own, or else every client would get the same sample.
        self._seeds = random.Random(defaults.get("seed", spec.settings.seed))
        self._default_languages = languages
        if languages.target and not any(map(column_in, languages)):
            Tokenizer(spec.vocabularies).marks(
                with_saved_languages(
                    ReadOptions().with_languages(languages), self._templates
                ).languages
            )
        self.max_model_len = lengths.context or lengths.inputs
        self.default: RequestProcessor | None = None
        self.max_new_tokens = 0
        if not spec.network.has_decoder and all(value is None for value in defaults.values()):
            return
        self.default = request_processor_for(model, **defaults)
        options.BEAMS.check("beam_size", self.default.params.beam_size)
        self.max_new_tokens = self.default.logits_processors.new_tokens
        if "max_new_tokens" not in defaults:
            self.max_new_tokens = max(self.max_new_tokens, lengths.max_targets or lengths.targets)

    def completion(self, body: CompletionBody) -> ProcessedRequest:
        prompts = body.prompts
        options.SEQUENCES.check_total("prompt", len(prompts))
        prompts = self._filled(prompts, body)
        processed = self._generation("prompt", prompts, body, body.keywords())
        return self._with_echoes(processed, prompts) if body.echo else processed

    def chat(self, body: ChatBody) -> ProcessedRequest:
        self._check_template(body.template)
        conversation, given = self._conversation(body), body.keywords()
        prompt = templating.chat_prompt(
            self._templates, conversation, self._vocabularies, body.template, self._languages(body)
        )
        tools, opening = self._tools(body, conversation), []
        if tools and tools.is_required:
            # Any response_format describes a text, and this answer will have none.
            given["json_schema"] = tools.schema()
            if self._is_lm and tools.form.opening:
                opening = self._vocabularies.targets.encode_verbatim(tools.form.opening)
        elif tools and "json_schema" in given:
            raise UsageError(
                "response_format would bar every call of tools. Leave it out, or set tool_choice "
                "to 'none' or 'required'."
            )
        processed = self._generation("messages", [prompt], body, given, opening)
        return dataclasses.replace(processed, tools=tools)

    def score(self, body: ScoreBody) -> ProcessedRequest:
        self._model.spec.network.check_has_decoder("score targets")
        inputs = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        targets = [body.targets] if isinstance(body.targets, str) else body.targets
        if inputs is None and not self._is_lm:
            message = "inputs is missing, and this model scores targets given inputs."
            raise FieldError("inputs", message, "missing_required_parameter")
        options.SEQUENCES.check_total("targets", max(len(targets), len(inputs or ())))
        if not targets:
            raise UsageError("targets is an empty list. Give a text, or several.")
        self._check_template(body.template)
        reading = ReadOptions.of_prompts(
            "" if body.template is False else body.template, *self._languages(body)
        )
        pairs = pair_up(*templating.pairs_with(self._templates, inputs, targets, reading))
        scorer = Scorer(self._model, shows_progress=False)
        examples, prompt_tokens = [scorer.encode(*pair) for pair in pairs], 0
        tokenizer = Tokenizer(self._vocabularies)
        for (text, target), example in zip(pairs, examples, strict=True):
            self._check_output("targets", needed := len(example["targets"]))
            tokenizer.encode(None, target)
            if text is not None:
                prompt_tokens += len(self._prompt_ids("inputs", text, tokenizer, needed))
        jobs = _jobs(scorer.token_log_probs, examples)
        return ProcessedRequest(prompt_tokens, _warnings(tokenizer), jobs=jobs)

    def embedding(self, body: EmbeddingBody) -> ProcessedRequest:
        if self._model.spec.network.continues_prompts:
            message = "Embeddings need an encoder, and this model has none. Serve one such as T5."
            raise FieldError("model", message, "model_not_supported")
        options.TEXTS.check_total("input", len(body.inputs))
        tokenizer = Tokenizer(self._vocabularies)
        texts = self._filled(body.inputs, body)
        rows = [self._prompt_ids("input", each, tokenizer) for each in texts]

        def embed(examples: list[Tokens]) -> list[np.ndarray]:
            vectors = embeddings(self._model, examples, body.pooling, body.normalize)
            if body.dimensions not in (None, size := vectors.shape[-1]):
                raise UsageError(
                    f"dimensions={body.dimensions} cannot apply, since this model's embeddings "
                    f"have {size}. Leave it out."
                )
            return list(vectors)

        jobs = _jobs(embed, [{"inputs": ids} for ids in rows])
        return ProcessedRequest(sum(map(len, rows)), _warnings(tokenizer), jobs=jobs)

    def rerank(self, body: RerankBody) -> ProcessedRequest:
        """Scores "true" and "false" as the first token after monoT5's prompt, for each document."""
        options.TEXTS.check_total("documents", len(body.documents))
        answers = [self._vocabularies.targets.encode(word) for word in ("true", "false")]
        if self._model.spec.network.continues_prompts or any(len(ids) != 1 for ids in answers):
            raise FieldError(
                "model",
                "Reranking needs an encoder-decoder that has a token each for 'true' and 'false'. "
                "Serve one that was tuned as monoT5 was.",
                "model_not_supported",
            )
        tokenizer = Tokenizer(self._vocabularies)
        texts = (f"Query: {body.query} Document: {text} Relevant:" for text in body.texts)
        prompts = [self._prompt_ids("documents", text, tokenizer) for text in texts]
        examples = [
            {"inputs": ids, "targets": np.array(answer, np.int32)}
            for ids in prompts
            for answer in answers
        ]
        jobs = _jobs(Scorer(self._model, shows_progress=False).token_log_probs, examples)
        return ProcessedRequest(sum(map(len, prompts)), _warnings(tokenizer), jobs=jobs)

    def _generation(
        self,
        field: str,
        prompts: Sequence[Any],
        body: GenerationBody,
        given: Mapping[str, Any],
        opening: Sequence[int] = (),
    ) -> ProcessedRequest:
        """`field` is where the prompts were given, and `opening` has ids to add to each."""
        processor, tokenizer = self._request_processor(body, given), Tokenizer(self._vocabularies)
        mbr = processor.params.options.get("mbr")
        width, factor = (mbr, "mbr") if mbr else (processor.params.beam_size, "beam_size")
        width *= processor.samples
        options.SEQUENCES.check_total(f"prompts times n times {factor}", len(prompts) * width)
        documents = list(map(processor.document, prompts))
        sentences = sum(len(document.sentences) for document in documents)
        options.SPLIT_SEQUENCES.check_total(f"sentences times n times {factor}", sentences * width)
        # With ignore_eos an output is as long as it can be, which the context may decide.
        needed = 0 if body.ignore_eos else processor.logits_processors.needed
        needed = max(needed, 1) if processor.params.limit else 0
        answers, tokens = list[Answer](), 0
        for place, (prompt, document) in enumerate(zip(prompts, documents, strict=True)):
            rows = [
                self._prompt_ids(field, each, tokenizer, needed, opening)
                for each in document.sentences
            ]
            answers += processor.answers(document, rows, place)
            tokens += len(prompt) if isinstance(prompt, list) else sum(map(len, rows))
        joins = [
            processor.continues_texts if isinstance(each, list) else processor.joins(each)
            for each in prompts
            for _ in range(processor.samples)
        ]
        return ProcessedRequest(tokens, _warnings(tokenizer), processor, answers, joins)

    def _request_processor(
        self, body: GenerationBody, keywords: Mapping[str, Any]
    ) -> RequestProcessor:
        """Checks a request's options, among them those that OpenAI allows and `generate` lacks."""
        given = {"seed": self._seeds.randrange(limits.MAX_SEED), **keywords}
        if writes_nothing := body.asks_for_no_tokens:
            given["max_new_tokens"] = 1
        copies = 0
        if given.get("temperature") == 0 and "beam_size" not in given and (body.n or 1) > 1:
            copies = options.SEQUENCES.whole_number("n", given.pop("num_return_sequences"))
        processor = request_processor_for(self._model, self._defaults, **given)
        if body.ignore_eos:
            given["min_new_tokens"] = processor.logits_processors.new_tokens
            processor = request_processor_for(self._model, self._defaults, **given)
        params, processors = processor.params, processor.logits_processors
        options.BEAMS.check("beam_size", params.beam_size)
        self._check_output(None, max(processors.new_tokens, len(processors.prefix)))
        if writes_nothing:
            rules = dataclasses.replace(params.rules, max_length=0)
            params = dataclasses.replace(params, limit=0, rules=rules)
        return dataclasses.replace(processor, params=params, samples=copies or processor.samples)

    def _with_echoes(self, processed: ProcessedRequest, prompts: Sequence[Any]) -> ProcessedRequest:
        vocabulary, processor = self._vocabularies.inputs, processed.processor
        has_json = isinstance(vocabulary, ByteLevelVocabulary)
        starts = vocabulary.tokens_around_a_text()[0] if has_json and self._reads_a_start else []
        echoes = []
        if (
            processor.logprobs is not None
            and "split_inputs" in processor.params.options
            and processor.splitter
        ):
            raise UsageError(
                "echo cannot apply with logprobs and split_inputs, since the model never reads "
                "the whole prompt. Leave out one of them."
            )
        for prompt, answer in zip(prompts, processed.answers[:: processor.samples], strict=True):
            if isinstance(prompt, list):
                ids = our_ids(vocabulary, "prompt", prompt)
                decode = vocabulary.decode_verbatim if has_json else vocabulary.decode
                echoes.append(Echo(decode(ids.tolist()), ids))
            else:
                echoes.append(
                    Echo(str(prompt), np.array([*starts, *answer.requests[0].inputs], np.int32))
                )
        if processor.logprobs is None:
            return dataclasses.replace(processed, echoes=echoes)
        if not self._is_lm:
            raise UsageError(
                "echo cannot apply with logprobs, since only a language model predicts its prompt. "
                "Use /v1/score."
            )
        # Mesh TensorFlow's own start, id 0, is no token that a client could send.
        scorer = Scorer(self._model, False, add_special_tokens=not self._decoder.start_token)
        score = functools.partial(scorer.token_scores, top=processor.logprobs)
        jobs = _jobs(score, [{"targets": echo.ids} for echo in echoes])
        return dataclasses.replace(processed, echoes=echoes, jobs=jobs)

    @property
    def _reads_a_start(self) -> bool:
        """Whether the model reads one of the tokenizer's tokens, unasked, before every prompt."""
        return self._is_lm and self._decoder.attend_to_start and bool(self._decoder.start_token)

    def _conversation(self, body: ChatBody) -> Conversation:
        template = chat_template_of(self._vocabularies.targets)

        def reads(name: str) -> bool:
            return bool(template and template.mentions(name))

        if body.chat_template_kwargs and not template:
            raise UsageError("chat_template_kwargs cannot apply, since there is no chat template.")
        variables, effort = dict(body.chat_template_kwargs or {}), body.reasoning_effort
        if effort and reads("reasoning_effort"):
            variables.setdefault("reasoning_effort", effort)
        elif effort == "none":
            variables.setdefault("enable_thinking", False)
        elif effort:
            raise FieldError(
                "reasoning_effort",
                f"reasoning_effort={quoted(effort)} is not read by this model's chat template. "
                "Leave it out.",
                "unsupported_parameter",
            )
        # "developer" is OpenAI's newer name for "system", and most templates would drop it.
        renames = not reads("developer")
        messages = [
            {**each, "role": "system"} if renames and each.get("role") == "developer" else each
            for each in body.messages
        ]
        names = {function.name for function in body.callable_functions()}
        tools = [tool for tool in body.tools or () if tool["function"]["name"] in names]
        return Conversation.of(messages, tools, variables)

    def _tools(self, body: ChatBody, conversation: Conversation) -> Tools | None:
        if not (functions := body.callable_functions()):
            return None
        if not body.requires_a_call and any(function.strict for function in functions):
            raise FieldError(
                "tools",
                "tools has a strict function, and a schema is enforced only where a call is "
                "required. Set tool_choice to 'required' or to a function, or leave out strict.",
                "unsupported_parameter",
            )
        form = call_format(self._vocabularies, conversation.variables)
        return Tools(form, functions, body.requires_a_call, body.allows_several_calls)

    def _languages(self, body: Templated) -> LanguagePair:
        source, target = LanguagePair.checked(body.source_language, body.target_language)
        usual = self._default_languages
        return LanguagePair(source or usual.source, target or usual.target)

    def _filled(self, prompts: Sequence[Any], body: Templated) -> list[Any]:
        """Fills the template with each text or object. Token ids stay as they are."""
        template, languages = body.template, self._languages(body)
        self._check_template(template)
        if isinstance(prompts[0], list):
            if template:
                raise UsageError(
                    "template cannot apply to token ids. Leave it out, or give a text."
                )
            return [in_languages(ids, languages) for ids in prompts]  # It refuses any.
        return templating.prompts_with(self._templates, prompts, template, languages)

    def _check_template(self, template: Any) -> None:
        if template and template not in self._templates:
            raise UsageError(
                f"template={quoted(template)} is not one of this model's, which are "
                f"{list(self._templates)}. Name one, or give false and the whole text."
            )

    def _prompt_ids(
        self,
        field: str,
        prompt: Any,
        tokenizer: Tokenizer,
        new_tokens: int = 0,
        opening: Sequence[int] = (),
    ) -> np.ndarray:
        """Returns a prompt's ids. One that is too long is refused, since no client sees a log."""
        if isinstance(prompt, list):
            ids = self._given_ids(field, prompt)
        else:
            ids = tokenizer.encode(prompt, None)["inputs"]
            # A language model goes on from its prompt, which so has no end token.
            ids = np.array([*ids[:-1], *opening], np.int32) if self._is_lm else ids
        shown, context = f"The prompt {quoted(str(prompt))} has {len(ids):,}", self._lengths.context
        if len(ids) > (most := self._lengths.inputs):
            advice = self._or_raise("a longer --sequence_length", most)
            message = f"{shown} tokens, and the limit is {most:,}. Shorten it{advice}."
            raise FieldError(field, message, _TOO_LONG)
        if context and len(ids) + new_tokens > context:
            raise FieldError(
                field,
                f"{shown} tokens, which leaves the output too few of the model's {context:,} "
                "positions. Shorten it.",
                _TOO_LONG,
            )
        return ids

    def _given_ids(self, field: str, theirs: list[int]) -> np.ndarray:
        ids = our_ids(self._vocabularies.inputs, field, theirs)
        if not len(ids) or not ids.all():
            fault = "the id 0, which is padding" if len(ids) else "an empty list of ids"
            raise FieldError(field, f"{field} has {fault}. Give the ids of a text.")
        return ids[1:] if self._reads_a_start and ids[0] == self._decoder.start_token else ids

    def _check_output(self, field: str | None, tokens: int) -> None:
        if tokens > (most := self.max_new_tokens):
            raise UsageError(
                f"The request needs room for {tokens:,} tokens of {field or 'output'}, and the "
                f"limit {'' if field else 'of max_new_tokens '}is {most:,}. Ask for "
                f"fewer{self._or_raise('a higher --max_new_tokens', most)}."
            )

    def _or_raise(self, flag: str, limit: int) -> str:
        """Returns advice to raise a limit, unless the model itself sets that limit."""
        positions = self._model.spec.max_positions
        return "" if positions and limit >= positions - 1 else f", or start the server with {flag}"


def _warnings(tokenizer: Tokenizer) -> list[str]:
    return list(tokenizer.coverage.warnings("the request"))


def _jobs(run: Callable[[list[Tokens]], Any], examples: Sequence[Tokens]) -> list[Job]:
    return [functools.partial(run, batch) for batch in _in_batches(examples)]


def _in_batches(examples: Sequence[Tokens]) -> Iterator[list[Tokens]]:
    batch, tokens = list[Tokens](), 0
    for place, example in enumerate(examples):
        batch.append(example)
        tokens += sum(map(len, example.values()))
        if tokens >= _TOKENS_IN_A_JOB or place == len(examples) - 1:
            yield batch
            batch, tokens = [], 0

"""The model `mtf` of lm-evaluation-harness. Importing this module registers it.

It tokenizes, truncates and scores as the harness's `hf` model does, so that the two give the same
figures. All ids here are our own, and not the tokenizer's.
"""

import dataclasses
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.compat import harness_tables
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.errors import UsageError, one_of, whole_number
from mtf_model.generate import generation
from mtf_model.generate.request_processor import request_processor_for
from mtf_model.generate.sampling_params import EvalParams, names
from mtf_model.io.messages import counted, log
from mtf_model.loader import context_length
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.model import MtfModel
from mtf_model.parallel.batch import Lengths
from mtf_model.score.scorer import Scorer
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.chat import Conversation, chat_template_of
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, settings_of
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens
from mtf_model.tokenizers.vocabularies import EOS_ID

try:
    # This registers the harness's own models, which it does unasked only if it has no others.
    import lm_eval.models  # noqa: F401
    from lm_eval import utils
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_MAX_LENGTH
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
except ModuleNotFoundError as error:
    raise UsageError(
        f"The harness needs {error.name}, which is not installed. Install mtf_model[eval]."
    ) from None

harness_tables.repair()

NAME = "mtf"
# The harness's command passes these even when it is given no --device or --batch_size.
_UNASKED_DEVICE, _UNASKED_BATCH_SIZE = "cuda:0", "1"


@register_model(NAME)
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """An encoder-decoder or a language model, on any mesh.

    Args:
        pretrained: An `MtfModel`, or whatever `MtfModel.from_pretrained` opens.
        checkpoint_step: As for `MtfModel.generate`.
        max_length: The most tokens that the model reads. The default is as for the `hf` model.
        batch_size: The rows in a batch. With 1 or "auto", they are chosen as for `score`.
        max_batch_size: The rows in a batch, with `batch_size="auto"`.
        device: The kind of device that the model must be on. JAX chooses the devices.
        **settings: Any keywords of `MtfModel`, such as `mesh_shape` or `precision`.
    """

    def __init__(
        self,
        pretrained: Any = None,
        checkpoint_step: int | str = DEFAULT_STEP,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        rows = max_batch_size if str(batch_size).startswith("auto") else batch_size
        if rows is not None and str(rows) != _UNASKED_BATCH_SIZE:
            settings["batch_size"] = int(rows) if str(rows).isdigit() else rows
        opened = _opened(pretrained, settings)
        with quiet_loggers():
            model = opened._workspace.loader.one(checkpoint_step)
            spec = context_length.for_evaluation(model.spec, Lengths(1, 1))
        _check(model, device)
        self._model, self._name = dataclasses.replace(model, spec=spec), opened.model_dir
        self._tokenizer, self._vocabulary = Tokenizer(spec.vocabularies), spec.vocabularies.targets
        self._is_lm = spec.network.model_type == "lm"
        self._has_json = isinstance(self._vocabulary, ByteLevelVocabulary)
        # Such a model's texts have whatever start their tokenizer adds. Any other starts from id 0.
        first = spec.network.options[-1]
        has_own_start = bool(first.start_token) or not first.attend_to_start
        self._reads_ids_alone = self._is_lm and self._has_json and has_own_start
        self.backend = "causal" if self._is_lm else "seq2seq"
        self.max_length = _max_length(self._model, max_length)

    @property
    def eot_token_id(self) -> int:
        return EOS_ID

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows. Mesh TensorFlow's own start is id 0."""
        if self._is_lm and not self._reads_ids_alone:
            return 0
        if not self._has_json:
            return EOS_ID
        start = self._vocabulary.settings.special_tokens.get("bos_token")
        return int(self._vocabulary.encode_verbatim(start)[0]) if start else EOS_ID

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UsageError(
                f"apply_chat_template={chat_template!r} names a template, and only the model's "
                "default can be applied. Leave out the name."
            )
        return self._template().source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is left open for the model to go on."""
        text: str = self._template().render(Conversation.of(chat_history), add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()
        return text[: text.rindex(last) + len(last)]

    def _template(self) -> Any:
        if not (template := chat_template_of(self._vocabulary)):
            raise UsageError(f"{self._name} has no chat template. Leave out --apply_chat_template.")
        return template

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if not self._is_lm and add_special_tokens is not False:
            return list(self._tokenizer.encode(string, None)["inputs"].tolist())
        if not self._has_json:
            return list(self._tokenizer.encode(None, string, end_targets=False)["targets"].tolist())
        ids: list[int] = self._vocabulary.encode_verbatim(string)
        before, after = self._vocabulary.tokens_around_a_text()
        if add_special_tokens is None:
            add_special_tokens = ids[:1] != [self.prefix_token_id]
        return [*before, *ids, *after] if add_special_tokens else ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        examples = [self._example(context, ids) for _, context, ids in requests]
        room = self.max_length + self._is_lm
        _report_cuts(sum(len(c) + self._is_lm * len(ids) > room for _, c, ids in requests), room)
        scorer = Scorer(self._model, add_special_tokens=not self._reads_ids_alone)
        with quiet_loggers():
            found = scorer.likelihoods(examples)
        results = [(each.score, each.is_greedy) for each in found]
        for (texts, *_ids), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def _example(self, context: list[int], ids: list[int]) -> Tokens:
        """A context that is too long loses its start."""
        if len(ids) > self.max_length:
            raise UsageError(
                f"A continuation has {len(ids):,} tokens, and max_length is {self.max_length:,}. "
                "Raise max_length."
            )
        if not self._is_lm:
            inputs = np.array(context[-self.max_length :], np.int32)
            return {"inputs": inputs, "targets": np.array(ids, np.int32)}
        joined = [*(-n for n in context if n), *ids]
        return {"targets": np.array(joined[-self.max_length - 1 :], np.int32)}

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        windows, owners = [], []
        for place, request in enumerate(requests):
            ids, prefix = self.tok_encode(request.args[0]), self.prefix_token_id
            for window in utils.get_rolling_token_windows(ids, prefix, self.max_length, 1):
                context, scored = utils.make_disjoint_window(window)
                windows.append((None, context, scored))
                owners.append(place)
        totals = [0.0] * len(requests)
        for place, (score, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[place] += score
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        by_options, texts = defaultdict(list), {}
        for place, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(place)
        for places in by_options.values():
            contexts = [requests[place].args[0] for place in places]
            with quiet_loggers():
                found = self._generate(contexts, requests[places[0]].args[1])
            for place, text in zip(places, found, strict=True):
                texts[place] = text
                self.cache_hook.add_partial("generate_until", requests[place].args, text)
        return [texts[place] for place in range(len(requests))]

    def _generate(self, contexts: list[str], given: Mapping[str, Any]) -> list[str]:
        options = _as_our_options(given)
        room = self.max_length - self._is_lm * options["max_new_tokens"]
        if room < 1:
            raise UsageError(
                f"max_gen_toks={options['max_new_tokens']} leaves a prompt no room in max_length="
                f"{self.max_length}. Lower the one, or raise the other."
            )
        prompts = [self.tok_encode(each) or [self.prefix_token_id] for each in contexts]
        _report_cuts(sum(len(ids) > room for ids in prompts), room)
        examples = [{"inputs": np.array([n for n in p[-room:] if n], np.int32)} for p in prompts]
        model = self._model
        if self._reads_ids_alone:
            model = dataclasses.replace(model, spec=model.spec.without_start_token())
        processor = request_processor_for(model, samples_unasked=False, **options)
        outputs = generation.outputs_of(model, examples, contexts, processor)
        texts = (processor.text(best) for best, *_ in outputs)
        return [postprocess_generated_text(text, options["stop"], None) for text in texts]


def run_command(arguments: Sequence[str]) -> None:
    """Runs the harness's command, with `--model mtf` unless the arguments name another model."""
    first, *rest = arguments or ["--help"]
    if first.startswith("-"):
        first, rest = "run", [first, *rest]
    program = sys.argv
    sys.argv = ["mtf-model harness", first, *(["--model", NAME] if first == "run" else []), *rest]
    try:
        cli_evaluate()
    finally:
        sys.argv = program


def _opened(pretrained: Any, settings: Mapping[str, Any]) -> MtfModel:
    if pretrained is None:
        raise UsageError("The harness needs a model. Give --model_args pretrained=FOLDER_OR_NAME.")
    if not isinstance(pretrained, MtfModel):
        return MtfModel.from_pretrained(pretrained, **settings)
    if settings:
        raise UsageError(
            f"{min(settings)} cannot apply to an open MtfModel. Give it where that is made."
        )
    return pretrained


def _check(model: LoadedModel, device: str | None) -> None:
    network, platform = model.spec.network, model.spec.plan.platform
    network.check_has_decoder("be evaluated by the harness")
    if network.model_type not in ("bitransformer", "lm"):
        raise UsageError(
            f"The harness needs model_type 'bitransformer' or 'lm', and this model's is "
            f"{network.model_type!r}. Use eval."
        )
    if device not in (None, _UNASKED_DEVICE, platform, "cuda" if platform == "gpu" else platform):
        raise UsageError(
            f"device={device!r} cannot apply, since JAX runs this model on the {platform.upper()}. "
            "Leave it out, and choose devices with JAX_PLATFORMS or mesh_devices."
        )


def _max_length(model: LoadedModel, given: int | None) -> int:
    spec, most = model.spec, model.spec.context_length
    if given is None:
        config = settings_of(spec.vocabularies.inputs).fields_of(TOKENIZER_CONFIG)
        stated = config.get("model_max_length")
        # transformers writes a huge number for a tokenizer that has no limit.
        stated = stated if isinstance(stated, int) and 0 < stated < 2**31 else DEFAULT_MAX_LENGTH
        return int(min(most, spec.max_positions or stated))
    if whole_number("max_length", given) > most:
        raise UsageError(
            f"max_length={given} is above the model's context of {most:,} tokens. Lower it, or "
            "give a model with no table of positions a longer sequence_length."
        )
    return given


def _as_our_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a task's `generation_kwargs` into keywords of `generate`, which checks them."""
    options = dict(normalize_gen_kwargs(given, DEFAULT_MAX_GEN_TOKS))
    temperature = options.pop("temperature", None)
    options["temperature"] = (temperature or 1.0) if options.pop("do_sample") else None
    options["stop"] = [text for text in options.pop("until") if text] or None
    options["max_new_tokens"] = options.pop("max_gen_toks")
    options.setdefault("beam_size", options.pop("num_beams", None))
    for name in options:
        one_of("A name in generation_kwargs", name, names(EvalParams))
    return {"split_inputs": "none", **options}


def _report_cuts(count: int, room: int) -> None:
    if count:
        log.warning(f"{counted(count, 'request')} lost the start, to fit in {room:,} tokens.")

"""GRPO's batches: outputs that the model samples for some prompts, with their advantages."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_model import limits
from mtf_model.backends import hosts
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.columns import PromptRow
from mtf_model.data.packing import FeatureConverter
from mtf_model.data.rewards import REWARD
from mtf_model.data.source import Source
from mtf_model.data.stream import Stream, TrainingBatch
from mtf_model.data.tokenization import encode_row
from mtf_model.errors import UsageError
from mtf_model.generate import engine
from mtf_model.generate.request_processor import RequestProcessor, request_processor_for
from mtf_model.generate.sampling_params import FOR_GRPO
from mtf_model.loader.loaded_model import LoadedModel, ProgramCache
from mtf_model.loader.spec import ModelSpec
from mtf_model.models import adapters
from mtf_model.models.lora import Lora
from mtf_model.models.program import Signature, signature_of
from mtf_model.models.weights import Weights, in_memory
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens
from mtf_model.train.rollout_batches import RolloutBatches, Sample

# The policy is the model's own distribution, whatever its generation_config.json would bar.
_UNFILTERED = {
    **{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
    **{"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_new_tokens": 0},
}
# TRL adds this to a group's standard deviation.
_EPSILON = 1e-4
_LENGTH_UNIT = 16
_SAMPLES_LOGGED, _CHARACTERS_LOGGED = 4, 1000


class Rollouts:
    """Turns a batch of prompts into the batch that a step trains on.

    Attributes:
        spec: The model, with the lengths, rows and microbatches of that batch.
    """

    def __init__(
        self, spec: ModelSpec, task: FileTask, split: str, seed: int, model_dir: str
    ) -> None:
        _refuse_what_cannot_sample(spec)
        assert task.reward
        self._task, self._reward, self._seed = task, task.reward, seed
        self._settings, self._tokenizer = spec.settings, Tokenizer(spec.vocabularies)
        self._programs = ProgramCache(model_dir, announce=False)
        self._source = _Prompts(task, split, seed)
        self._sampler = spec
        params = self._processor().params
        self._sampler = _with_room_for(spec, params.limit)
        self._batches = RolloutBatches(self._sampler)
        self.spec, self._converter = self._batches.spec, self._sampler.converter()

    @property
    def prompts(self) -> Stream:
        """Batches in which each row is the number of one of the step's prompts."""
        numbers = _Numbers(self._converter.model_type, self._converter.lengths)
        return Stream(self._source, numbers, (self._settings.prompts_per_step,), pack=False)

    @property
    def signature(self) -> Signature:
        return signature_of(self._batches.packed([], 1)[0])

    def __call__(self, prompts: TrainingBatch, step: int, state: Weights) -> TrainingBatch:
        """Samples with the weights after `step` updates, which `state` has on the devices."""
        size, processor = self._settings.group_size, self._processor()
        rows = [self._source.rows[number] for number in prompts.features["targets"][:, 0]]
        samples = self._sampled(processor, rows, step, state)
        outputs = [sample.output for sample in samples]
        of_outputs = [row for row in rows for _ in range(size)]
        joins = (processor.joins(self._task.prompt_of(row)) for row in of_outputs)
        texts = list(map(processor.text, outputs, joins))
        # A function may be slow or random, so one host calls it for all.
        scores = hosts.broadcast("rewards", lambda: self._reward(of_outputs, texts))

        rewards = np.reshape(scores[REWARD], (-1, size))
        spreads = rewards.std(axis=1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (spreads + _EPSILON)
        differs = np.ptp(rewards, axis=1) > 0
        taught = [
            sample._replace(advantage=advantages.flat[n])
            for n, sample in enumerate(samples)
            if differs[n // size]
        ]
        tokens = sum(len(output.ids) for output in outputs)
        features, padding = self._batches.packed(taught, tokens)
        metrics = {
            **{name: float(np.mean(values)) for name, values in scores.items()},
            "reward_std": float(spreads.mean()),
            "equal_groups": float(1 - differs.mean()),
            "output_length": tokens / len(outputs),
            "cut_outputs": float(np.mean([output.finish == "length" for output in outputs])),
            "padding": round(padding, 4),
            "samples": [
                [str(rows[0].prompt)[-_CHARACTERS_LOGGED:], text[:_CHARACTERS_LOGGED], reward]
                for text, reward in zip(texts, rewards[0, :_SAMPLES_LOGGED].tolist(), strict=False)
            ],
        }
        return TrainingBatch(features, prompts.after, metrics=metrics)

    def close(self) -> None:
        self._programs.close()
        self._converter.report_cuts(f"the prompts that this run read of {self._source.name}")

    def _processor(self) -> RequestProcessor:
        model = LoadedModel(self._sampler, in_memory("", {}), 0, self._programs)
        if reason := engine.why_no_engine(model):
            raise UsageError(f"--objective grpo cannot sample from this model, since {reason}.")
        options = {**(self._settings.sampling or {}), "beam_size": 1}
        return request_processor_for(
            model, _UNFILTERED, **options, seed=self._seed, split_inputs="none"
        )

    def _encoded(self, row: PromptRow) -> np.ndarray:
        (tokens,) = encode_row(self._task, row, self._tokenizer, self._converter.lengths.inputs)
        return self._converter.shape({"inputs": tokens["inputs"]})["inputs"]

    def _sampled(
        self, processor: RequestProcessor, rows: Sequence[PromptRow], step: int, state: Weights
    ) -> list[Sample]:
        """Returns a group of outputs for each prompt, end to end."""
        lora, requests = Lora.of(self._settings), {}
        weights = adapters.merged_on_devices(state, lora.scale if lora else 0.0)
        for place, row in enumerate(rows):
            document = processor.document(self._task.prompt_of(row))
            (request,) = processor.answers(document, [self._encoded(row)], place)[0].requests
            for sample in range(self._settings.group_size):
                key = (step, place, sample)
                requests[key] = dataclasses.replace(request, draw_key=key, log_probs=0)
        model, found = LoadedModel(self._sampler, weights, step, self._programs), {}
        for finished in engine.as_finished(model, [requests], is_repeatable=True):
            for key, outputs in finished.items():
                if isinstance(outputs, UsageError):
                    raise UsageError(f"{rows[key[1]].where}: {outputs}")
                found[key] = outputs[0]
        return [Sample(request, found[key]) for key, request in requests.items()]


def _refuse_what_cannot_sample(spec: ModelSpec) -> None:
    settings = spec.settings
    for name, is_used in {
        "pipeline_stages": (settings.pipeline_stages or 1) > 1,
        "ensemble_inputs": settings.ensemble_inputs,
        "frozen_dtype": settings.frozen_dtype == "int8",
        "model_type": spec.network.model_type not in ("bitransformer", "lm"),
        "batch_size": "batch_size" in spec.configuration.given,
    }.items():
        if is_used:
            advice = "Give prompts_per_step" if name == "batch_size" else "Leave it out"
            raise UsageError(
                f"{name}={getattr(settings, name) or spec.network.model_type!r} cannot apply with "
                f"--objective grpo. {advice}."
            )
    options = settings.sampling or {}
    for name in (name for name in options if name not in FOR_GRPO):
        raise UsageError(
            f"sampling has {name}={options[name]!r}, which cannot apply with --objective grpo. Its "
            f"options are {', '.join(FOR_GRPO)}."
        )
    if options.get("temperature") == 0 or options.get("top_k") == 1:
        raise UsageError(
            f"sampling={options} would make a group's outputs all the same, so nothing could be "
            "learned. Give a temperature above 0, and a top_k above 1."
        )


def _with_room_for(spec: ModelSpec, new_tokens: int) -> ModelSpec:
    lengths, unit = spec.plan.lengths, math.lcm(_LENGTH_UNIT, spec.plan.mesh.ways("length"))
    if new_tokens <= lengths.targets:
        return spec
    targets = min(new_tokens + -new_tokens % unit, spec.context_length)
    return spec.with_lengths(dataclasses.replace(lengths, targets=targets))


class _Prompts(Source):
    """A split's rows, in memory. An example is the number of one row."""

    has_inputs = True

    def __init__(self, task: FileTask, split: str, seed: int) -> None:
        self.name, self._seed = task.describe(split), seed
        self.rows: list[PromptRow] = []
        digest = hashlib.sha256(str(task.reward).encode())
        for row in task.examples(split):
            assert isinstance(row, PromptRow)
            self.rows.append(row)
            limits.PROMPTS.check_total(self.name, len(self.rows))
            digest.update(repr((*row, row.columns)).encode(errors="replace"))
        self.size, self.contents = len(self.rows), digest.hexdigest()[:16]
        self.identity = f"{self.contents}/{seed}"

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        order = np.random.default_rng([self._seed, number]).permutation(len(self.rows))
        return ({"targets": order[place : place + 1]} for place in range(skip, len(order)))


class _Numbers(FeatureConverter):
    """Leaves the examples of `_Prompts` as they are."""

    def row_lengths(self, has_inputs: bool) -> dict[str, int]:
        return {"targets": 1}

    def shape(self, example: Tokens) -> Mapping[str, np.ndarray]:
        return example

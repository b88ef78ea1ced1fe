"""`trim_vocabulary`: finds the tokens that a corpus uses, and cuts a model down to them."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.data import templating
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.saved_templates import with_saved_columns
from mtf_model.data.tokenization import tokenize
from mtf_model.errors import UsageError
from mtf_model.io.messages import log, quoted
from mtf_model.layers.options import Layers
from mtf_model.loader.spec import ModelSpec
from mtf_model.loader.surgery import with_vocabularies
from mtf_model.models.lora import Lora
from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.trimming import check_trimmable, trimmed
from mtf_model.tokenizers.vocabularies import Vocabularies

# The `Layers` options that hold ids.
_IDS = (
    *("start_token", "end_tokens", "forced_first_token", "suppressed_tokens"),
    "token_type_separator",
)
# The rows of a table are rounded up to a multiple of this, which any usual mesh divides.
_VOCAB_DIVISOR = 128


def corpus_of(given: Any) -> list[FileTask]:
    """Returns a task for each file or task of `trim_vocabulary`. Each file is read on its own."""
    sources = list(given) if isinstance(given, list) else [given]
    if not sources or not all(isinstance(s, str | os.PathLike | tuple | FileTask) for s in sources):
        raise UsageError(
            f"trim_vocabulary={quoted(given)} must be a data file, a task that register_task "
            "returned, or a list of those."
        )
    return [each if isinstance(each, FileTask) else file_of(each) for each in sources]


def file_of(path: Any, reading: ReadOptions | None = None) -> FileTask:
    return FileTask("corpus", {"train": path}, reading or ReadOptions(), (), None)


def with_trimmed_vocabulary(
    model: TrainedModel, corpus: Sequence[FileTask], build: Callable[..., ModelSpec]
) -> TrainedModel:
    """Returns the model with only the tokens that the corpus needs. `build` gives its spec."""
    before = build(model)
    old, network = before.vocabularies, before.network
    check_trimmable(old)
    if model.unmerged and Lora.of(before.settings):
        raise UsageError(
            f"trim_vocabulary cannot apply to {model.weights.origin}, which has adapters. Add "
            "--lora_rank 0 (in Python, lora_rank=0), which merges them first."
        )
    splits = list(_splits_of(corpus, model))
    used, expected = _read(splits, old, np.arange(old.targets.vocab_size))
    for options in network.options:
        used.update(n for name in _IDS for n in np.ravel(getattr(options, name) or 0).tolist())

    # A model that can write its padding rows gets real tokens in their place.
    is_masked = network.tokens_before_masked_padding is not None
    new, former = trimmed(old, used, 1 if is_masked else _VOCAB_DIVISOR)
    if len(former) == old.targets.vocab_size:
        log.warning("The corpus and the special tokens need the whole vocabulary, so it all stays.")
        return model
    if _read(splits, new, former, is_quiet=True)[1] != expected:
        raise UsageError(
            "trim_vocabulary cannot cut this tokenizer without changing how it cuts the corpus. "
            "Import the model without it."
        )

    layers = _renumbered(network.options, former)
    model = model.with_bindings(_bindings(network.options, layers))
    model = dataclasses.replace(model, unmerged=None)
    model = with_vocabularies(model, before, new, lambda _: former, build)
    if (found := build(model).network.options) != layers:
        name = next(n for n in _IDS for a, b in zip(found, layers, strict=True) if _differ(a, b, n))
        raise UsageError(
            f"Layers.{name} is given as ids that trim_vocabulary changes. Leave it out here, and "
            "give it in the trimmed model's ids afterwards."
        )
    sizes = old.targets.vocab_size, len(former)
    log.info(f"The vocabulary keeps {sizes[1]:,} of its {sizes[0]:,} tokens.")
    return model


def _differ(one: Layers, other: Layers, name: str) -> bool:
    return bool(getattr(one, name) != getattr(other, name))


def _splits_of(corpus: Sequence[FileTask], model: TrainedModel) -> Iterator[tuple[FileTask, str]]:
    """Yields each split, read with the model's own columns and templates unless it has others."""
    for task in corpus:
        for split in task.splits:
            data, history = task.files[split], model.history
            own = task.with_options(with_saved_columns(data, task.reading, history.sources))
            own = templating.for_evaluation(history.templates, own, split, ReadOptions(), False)
            yield from ((each, split) for each in (own, own.rejected) if each)


def _read(
    splits: Sequence[tuple[FileTask, str]],
    vocabularies: Vocabularies,
    former: np.ndarray,
    is_quiet: bool = False,
) -> tuple[set[int], bytes]:
    """Returns the corpus's ids, and a hash of all their `former` ids in order."""
    is_used, digest = np.zeros(len(former), bool), hashlib.sha256()
    for ids in _sequences(splits, vocabularies, is_quiet):
        ids = np.abs(ids)  # A conversation's prompts are negative.
        is_used[ids] = True
        digest.update(former[ids].astype(np.int32).tobytes())
    return set(np.flatnonzero(is_used).tolist()), digest.digest()


def _sequences(
    splits: Sequence[tuple[FileTask, str]], vocabularies: Vocabularies, is_quiet: bool
) -> Iterator[np.ndarray]:
    """Yields the ids of each side of each example, and those of a chat template's own words."""
    swapped = dataclasses.replace(
        vocabularies, inputs=vocabularies.targets, targets=vocabularies.inputs
    )
    for task, split in splits:
        # Plain text may be of either side's language.
        is_of_a_side = "inputs" in task.sides or vocabularies.is_shared
        for each in [vocabularies] if is_of_a_side else [vocabularies, swapped]:
            store = tokenize(task, split, each, None)
            if not is_quiet:
                task.tell([tuple(notice) for notice in store.facts["notices"]])
            for place in range(len(store)):
                yield from store[place].values()
    tokenizer = Tokenizer(vocabularies)
    if tokenizer.chat and tokenizer.is_chat_model:
        yield from tokenizer.encode(Conversation.of_texts("a"), "a").values()


def _renumbered(options: Sequence[Layers], former: np.ndarray) -> list[Layers]:
    new = {old: number for number, old in enumerate(former.tolist())}

    def of(ids: Any) -> Any:
        return tuple(new[n] for n in ids) if isinstance(ids, tuple) else ids and new[ids]

    return [dataclasses.replace(o, **{n: of(getattr(o, n)) for n in _IDS}) for o in options]


def _bindings(old: Sequence[Layers], new: Sequence[Layers]) -> dict[str, Any]:
    scopes = ["encoder/", "decoder/"] if len(old) == 2 else [""]
    changes = {
        f"{scope}Layers.{name}": getattr(now, name)
        for scope, was, now in zip(scopes, old, new, strict=True)
        for name in _IDS
        if _differ(was, now, name)
    }
    return {**changes, "Unitransformer.vocab_divisor": _VOCAB_DIVISOR}

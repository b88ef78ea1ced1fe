"""What exported programs share: the shapes that they are built in, and their vocabularies' files.

A program has fixed shapes, and one as long as a model's whole context would make every call slow.
So an export holds a program for whole batches at the lengths of training, and a few programs for
longer inputs, which take one row at a time.
"""

import dataclasses
import json
from typing import Any

from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.io.messages import log
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.loader.spec import ModelSpec
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers import byte_level
from mtf_model.tokenizers.plain import ByteVocabulary
from mtf_model.tokenizers.tokenizing import tokens_around
from mtf_model.tokenizers.vocabularies import (
    EOS_ID,
    SENTENCEPIECE_FILE,
    Vocabularies,
    is_sentencepiece,
)

_MIN_LONGER_LENGTH = 512
_GROWTH = 4
# seqio's ByteVocabulary has padding, the end of a sequence and the unknown token before the bytes.
_FIRST_BYTE_ID = 3


def specs_by_length(as_trained: ModelSpec, whole: ModelSpec, scores: bool) -> list[ModelSpec]:
    """Returns a spec for each program of an export, shortest first.

    Args:
        as_trained: The model with the lengths of its config.
        whole: The model with the lengths that inference has. They are the same if a user gave them.
        scores: Whether the programs score targets. Otherwise `targets` is the limit of an output.
    """
    first, most = as_trained.plan.lengths, whole.plan.lengths
    if first == most:
        return [whole]
    if scores:
        most = Lengths(most.inputs, most.max_targets or most.targets)
        if whole.network.model_type == "delimited_lm":  # The two sides share one context.
            most = Lengths(most.targets // 2, most.targets // 2)

    def within(inputs: int, targets: int) -> Lengths:
        targets = min(targets, most.targets) if scores else most.targets
        return dataclasses.replace(most, inputs=min(inputs, most.inputs), targets=targets)

    specs = [whole.with_lengths(within(first.inputs, first.targets))]
    length, longest = (first.longest, most.longest) if scores else (first.inputs, most.inputs)
    while specs[-1].plan.lengths != most:
        length = max(_MIN_LONGER_LENGTH, length * _GROWTH)
        length = longest if 2 * length >= longest else length
        rows, lengths = whole.plan.mesh.replicas, within(length, length)
        plan = dataclasses.replace(whole.plan, batch_size=rows, lengths=lengths)
        specs.append(dataclasses.replace(whole, plan=plan))
        if length > LONGEST_DENSE_ROW:
            specs[-1] = specs[-1].with_hardware(long_rows=True)
    return specs


def in_the_models_ids(vocabularies: Vocabularies) -> dict[str, str | bytes]:
    """Returns tokenizer files that give the model's own ids, and `vocabulary.json` to list them."""
    is_shared = vocabularies.is_shared
    files: dict[str, str | bytes] = {}
    about: dict[str, Any] = {"padding_id": 0, "end_of_sequence_id": EOS_ID}
    for side, prefix in (("inputs", "" if is_shared else "inputs."), ("targets", "")):
        vocabulary = getattr(vocabularies, side)
        if is_sentencepiece(vocabulary):
            about[side] = {"kind": "sentencepiece", "file": prefix + SENTENCEPIECE_FILE}
            files[about[side]["file"]] = vocabulary.sp_model
        elif isinstance(vocabulary, byte_level.ByteLevelVocabulary):
            about[side] = {"kind": "tokenizers", "file": prefix + byte_level.TOKENIZER_FILE}
            files[about[side]["file"]] = _renumbered(vocabulary)
            # A language model's export takes each text alone, and so with what opens a prompt.
            around = tokens_around(vocabularies, "inputs" if vocabularies.model.is_lm else side)
            if around != ([], [EOS_ID]):
                about[side]["ids_before_a_text"], about[side]["ids_after_a_text"] = around
        elif isinstance(vocabulary, ByteVocabulary) or is_seqios(vocabulary, "ByteVocabulary"):
            about[side] = {"kind": "bytes", "first_byte_id": _FIRST_BYTE_ID}
        elif is_seqios(vocabulary, "PassThroughVocabulary"):
            about[side] = {"kind": "ids"}
        else:
            about[side] = {"kind": "custom", "class": type(vocabulary).__qualname__}
            log.warning(f"The export names the {side}' vocabulary, which is code, but lacks it.")
        about[side]["size"] = vocabulary.vocab_size
    return {**files, "vocabulary.json": json.dumps(about, indent=2)}


def _renumbered(vocabulary: byte_level.ByteLevelVocabulary) -> str:
    """Returns the tokenizer.json with its tokens renumbered to our ids."""
    definition = json.loads(vocabulary.definition)
    ours = {theirs: n for n, theirs in enumerate(vocabulary.original_ids.tolist(), 1)}
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    model = definition["model"]
    is_unigram = isinstance(model["vocab"], list)
    own = {text: n for n, (text, _) in enumerate(model["vocab"])} if is_unigram else model["vocab"]
    tokens = {"<|padding|>": 0, **{text: ours[n] for text, n in {**own, **added}.items()}}
    if is_unigram:
        # A Unigram model lists its pieces in the order of their ids, each with its score.
        scores, used = dict(model["vocab"]), set(tokens.values())
        tokens.update({f"<|unused {n}|>": n for n in range(max(used)) if n not in used})
        lowest, in_order = min(scores.values()), sorted(tokens, key=tokens.__getitem__)
        model["vocab"] = [[text, scores.get(text, lowest)] for text in in_order]
        model["unk_id"] = ours.get(model.get("unk_id"))
    else:
        model["vocab"] = tokens
    for token in definition["added_tokens"]:
        token["id"] = ours[token["id"]]
    return json.dumps({**definition, "post_processor": None, "truncation": None, "padding": None})

"""Exports a Hugging Face folder, as the first registered family that the model belongs to."""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.numpy

from mtf_model.architectures import protocol
from mtf_model.architectures.protocol import Architecture, ExportedModel, NotThisFamilyError
from mtf_model.checkpoint.huggingface import CONFIG, WEIGHTS
from mtf_model.config import selectors
from mtf_model.config.architecture import bindings_of, differences
from mtf_model.config.gin_internals import Key
from mtf_model.config.precedence import SavedConfig
from mtf_model.errors import UsageError
from mtf_model.generate import generation_config
from mtf_model.io import storage
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.network import Network
from mtf_model.models.score import learned_positions, trace_weights
from mtf_model.models.weights import Weights, fitted
from mtf_model.tokenizers import fairseq
from mtf_model.tokenizers.languages import marks_for
from mtf_model.tokenizers.tokenizer_settings import GENERATION, TOKENIZER_CONFIG, settings_of
from mtf_model.tokenizers.vocabularies import tokens_of


def architecture_of(spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]) -> Architecture:
    """Describes a model as one of a family, given its weights' shapes, or refuses it."""
    return _described(spec, shapes)[0]


def _described(
    spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Architecture, ExportedModel]:
    network, vocabulary = spec.network, spec.vocabularies.targets
    families = [each for each in protocol.families() if each.network_type == network.model_type]
    if not families:
        raise _not_standard(f"its model_type is {network.model_type!r}")
    if tokens_of(spec.vocabularies.inputs) != tokens_of(vocabulary):
        raise _not_standard("its inputs and targets have different vocabularies")

    with network.bindings.active():
        transformer = network.build()
    model = ExportedModel(
        network, transformer, shapes, vocabulary, spec.plan.lengths, spec.vocabularies.inputs
    )
    return _first_that_matches(families, model), model


def export_huggingface(spec: ModelSpec, weights: Weights, folder: str) -> str:
    weights = fitted(trace_weights(spec.network).variables, weights, seed=0)
    architecture, model = _described(spec, weights.shapes)
    vocabulary = model.vocabulary
    values = {architecture.canonical_name(name): value for name, value in weights.each()}
    tensors = architecture.to_tensors(values.__getitem__, vocabulary)
    values.clear()
    files = _files(spec, architecture, model)
    files[WEIGHTS] = safetensors.numpy.save(tensors, {"format": "pt"})
    # The config is written last, so that a folder which has it is whole.
    for name in sorted(files, key=lambda name: name == CONFIG):
        storage.write(os.path.join(folder, name), files[name])
    return folder


def tokenizer_and_generation_files(
    spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, str | bytes]:
    """Returns an export's files by name, less the weights and config.json."""
    files = _files(spec, *_described(spec, shapes))
    return {name: content for name, content in files.items() if name != CONFIG}


def _files(
    spec: ModelSpec, architecture: Architecture, model: ExportedModel
) -> dict[str, str | bytes]:
    files = architecture.export_files(model)
    if any(languages := spec.vocabularies.model.languages) and fairseq.marks_of(
        settings_of(model.vocabulary)
    ):
        source, target = marks_for(spec.vocabularies, languages).languages
        files[TOKENIZER_CONFIG] |= {"src_lang": source, "tgt_lang": target}
    files[GENERATION] = _generation_config(spec, files.get(GENERATION, {}))
    return {n: json.dumps(c, indent=2) if isinstance(c, dict) else c for n, c in files.items()}


def _generation_config(spec: ModelSpec, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a family's generation_config.json, with the lengths that outputs have here."""
    own = {
        n: v for n, v in generation_config.fields_of(spec).items() if n in generation_config.LENGTHS
    }
    if own.keys().isdisjoint(("max_length", "max_new_tokens")):  # transformers would stop at 20.
        if not spec.network.continues_prompts:
            own["max_length"] = spec.plan.lengths.targets + 1  # It counts the start token too.
        elif table := learned_positions(spec.network):
            own["max_length"] = table  # It would not stop at the end of the table by itself.
        else:
            own["max_new_tokens"] = spec.plan.lengths.targets
    return {n: value for n, value in fields.items() if n not in generation_config.LENGTHS} | own


def _first_that_matches(families: list[type[Architecture]], model: ExportedModel) -> Architecture:
    reasons = collections.defaultdict(list)
    for family in families:
        try:
            return _checked(family, model)
        except NotThisFamilyError as error:
            reasons[str(error)].append(family.name)
    if len(families) == 1:
        raise _not_standard(*reasons)
    clauses = (f"for {' or '.join(names)}, {reason}" for reason, names in reasons.items())
    raise _not_standard("; ".join(clauses))


def _checked(family: type[Architecture], model: ExportedModel) -> Architecture:
    """Describes a model as one of a family, if its variables and bindings are that family's."""
    try:
        architecture = family.from_model(model)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NotThisFamilyError("its layers or embeddings are of other kinds") from None
    expected = {correspondence.ours for correspondence in architecture.tensors()}
    if strays := expected ^ set(map(architecture.canonical_name, model.shapes)):
        raise NotThisFamilyError(f"it differs in the variable {min(strays)}")

    standard = bindings_of(SavedConfig(architecture.as_gin(), "the standard model"))
    # Building the standard model records every parameter that it reads, with the defaults.
    theirs = dataclasses.replace(model.network, bindings=standard)
    trace_weights(theirs)
    found = differences(model.network.bindings, standard)
    for key, difference in itertools.chain(found, _options_left_unset(model.network, theirs)):
        if not architecture.tolerates(key, model.network):
            raise NotThisFamilyError(f"it has {difference}")
    return architecture


def _options_left_unset(ours: Network, theirs: Network) -> Iterator[tuple[Key, str]]:
    """Yields the `Layers` that only the standard model sets, which `differences` cannot see."""
    for mine, other in zip(ours.options, theirs.options, strict=True):
        for field in dataclasses.fields(mine):
            key, value = ("", selectors.LAYERS, field.name), getattr(other, field.name)
            if getattr(mine, field.name) == field.default != value and selectors.is_architecture(
                key
            ):
                yield key, f"Layers.{field.name} = {field.default!r}, in place of {value!r}"


def _not_standard(reason: str) -> UsageError:
    names = " or ".join(family.name for family in protocol.families())
    return UsageError(
        f"format='huggingface' holds only a standard {names}, and this model is not one: "
        f"{reason}. Export it as format='saved_model' or 'saved_model_ids'."
    )

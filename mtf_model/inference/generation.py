"""From inputs to outputs, in the order of the inputs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.errors import UsageError
from mtf_model.inference import engine, in_graph, streaming
from mtf_model.inference.recipe import Recipe
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.tokenizing import Tokenizer, Tokens, checked_text


def encode_prompts(model: LoadedModel, inputs: Iterable[str]) -> list[Tokens]:
    """Tokenizes and shapes inputs, with a warning for whatever that loses."""
    tokenizer, shaper = Tokenizer(model.spec.vocabularies), model.spec.shaper()
    prompts = [
        shaper.shape(tokenizer.encode(checked_text("inputs", each), None)) for each in inputs
    ]
    tokenizer.report_unknown_characters("the inputs")
    shaper.report_cuts("the inputs")
    return prompts


def generate(model: LoadedModel, examples: Sequence[Tokens], recipe: Recipe) -> list[Any]:
    """Returns the recipe's result for each example, which has been shaped and has only inputs."""
    if recipe.streams and (recipe.is_scored or recipe.is_a_list):
        raise UsageError(
            "stream gives the pieces of one text, so logprobs, return_scores, n_best and "
            "num_return_sequences cannot apply. Leave them out, or leave out stream."
        )
    if recipe.streams:
        return [streaming.stream(model, e["inputs"], n, recipe) for n, e in enumerate(examples)]
    return list(map(recipe.result, outputs_of(model, examples, recipe)))


def outputs_of(
    model: LoadedModel, examples: Sequence[Tokens], recipe: Recipe
) -> list[list[engine.Output]]:
    """Returns the ids and scores from which the recipe makes each example's result."""
    prompts = list(enumerate(example["inputs"] for example in examples))
    if engine.why_no_engine(model):
        outputs = in_graph.outputs(model, examples, recipe.decoding, recipe.is_scored)
    else:
        requests = [each for place, prompt in prompts for each in recipe.requests(prompt, place)]
        found = iter(engine.run_all(model, requests, recipe.draft))
        outputs = [[*itertools.chain(*itertools.islice(found, recipe.samples))] for _ in prompts]
    _report_cuts([output for each in outputs for output in each[: recipe.samples]], recipe)
    return outputs


def _report_cuts(outputs: Sequence[engine.Output], recipe: Recipe) -> None:
    """Warns of outputs that a limit cut short, unless that limit is just what was asked for."""
    steering, cut = recipe.steering, sum(output.finish == "length" for output in outputs)
    is_asked = "max_new_tokens" in steering.controls
    if cut and (steering.has_a_pattern or not is_asked):
        setting = "max_new_tokens" if is_asked else "sequence_length's targets"
        log.warning(
            f"{cut:,} of {counted(len(outputs), 'output')} hit the limit of {steering.new_tokens} "
            f"tokens before ending. Raise {setting} to let them go on."
        )

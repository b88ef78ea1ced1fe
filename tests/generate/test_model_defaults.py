"""A model decodes as its generation_config.json asks, unless the call says otherwise.

scripts/fixtures/generation_references.py recorded what transformers writes with no keyword.
"""

import json
import re

import pytest
import tiny_models
import toy
from serving import served

from mtf_model import MtfModel, UsageError, register_task

RECORDED = tiny_models.read(toy.FIXTURES / "generation.json")
PROMPTS, CASES = RECORDED["prompts"], {(c["kind"], c["way"]): c for c in RECORDED["cases"]}
KINDS = list(dict.fromkeys(kind for kind, _ in CASES))
FAMILIES = (
    *("t5", "umt5", "t5gemma", "bart", "marian", "nllb"),
    *("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3", "gpt_neox"),
)


def cases(in_ci):
    return [case if case in in_ci else toy.long(*case) for case in CASES]


def as_skipped(texts):
    """Leaves out the sentinels and masks, which transformers may skip and we always write."""
    return [re.sub(r"<extra_id_\d+>|<mask>", "", text) for text in texts]


def asking(kind, folder, **fields):
    return tiny_models.changed(kind, folder, "generation_config.json", **fields)


def imported(kind, folder, settings=None, **fields):
    MtfModel(folder / "model").import_pretrained(asking(kind, folder, **fields))
    return MtfModel(folder / "model", **settings or {})


@pytest.fixture(scope="module")
def summarizer(tmp_path_factory):
    return imported("bart", tmp_path_factory.mktemp("bart"), **CASES["bart", "summary"]["fields"])


@pytest.mark.parametrize(
    ("kind", "way"),
    cases([*((k, "summary") for k in FAMILIES), ("marian", "greedy")]),
)
def test_python_gives_transformers_text(kind, way, tmp_path):
    case = CASES[kind, way]
    assert (
        as_skipped(imported(kind, tmp_path, **case["fields"]).generate(PROMPTS)) == case["outputs"]
    )


@pytest.mark.parametrize(("kind", "way"), cases([("llama", "summary")]))
def test_the_loop_in_the_graph_gives_transformers_text(kind, way, tmp_path):
    model = imported(kind, tmp_path, tiny_models.ESTIMATOR, **CASES[kind, way]["fields"])
    assert as_skipped(model.generate(PROMPTS)) == CASES[kind, way]["outputs"]


@pytest.mark.parametrize("kind", [k if k == "marian" else toy.long(k) for k in KINDS])
def test_the_command_gives_transformers_text(kind, command, tmp_path):
    case, lines = CASES[kind, "summary"], tmp_path / "lines.txt"
    model = imported(kind, tmp_path, **case["fields"])
    lines.write_text("\n".join(PROMPTS))
    output = command("predict", "--model_dir", model.model_dir, "--input_file", lines)[1]
    assert as_skipped(output.splitlines()) == case["outputs"]


@pytest.mark.parametrize("kind", [k if k == "marian" else toy.long(k) for k in KINDS])
def test_the_server_gives_transformers_text_and_the_scores_of_score(kind, tmp_path):
    case = CASES[kind, "summary"]
    model = imported(kind, tmp_path, **case["fields"])
    with served(model, slots=1) as client:
        reply = client.api.completions.create(model="any", prompt=PROMPTS)
        _, scored = client.send("/v1/score", {"inputs": PROMPTS[0], "targets": ["a <pad>", "hund"]})
    assert as_skipped(choice.text for choice in reply.choices) == case["outputs"]
    # Marian's decoding suppresses the padding token, and BART's forces a first one.
    scores, _ = model.score(PROMPTS[:1], ["a <pad>", "hund"], template=False)
    assert [each["score"] for each in scored["data"]] == pytest.approx(scores, abs=1e-4)


def test_a_call_gives_the_same_search_by_keywords_and_flags(command, tmp_path):
    fields, lines = CASES["t5", "exhaustive"]["fields"], tmp_path / "lines.txt"
    MtfModel(tmp_path / "model").import_pretrained(asking("t5", tmp_path, renormalize_logits=True))
    same = {name: fields[name] for name in ("length_penalty", "repetition_penalty")}
    same.update(beam_size=fields["num_beams"], max_new_tokens=fields["max_length"] - 1)
    found = MtfModel(tmp_path / "model").generate(PROMPTS, early_stopping="never", **same)
    assert found == CASES["t5", "exhaustive"]["outputs"]
    lines.write_text("\n".join(PROMPTS))
    flags = [f"--{name}={value}" for name, value in same.items()]
    predict = ("predict", "--model_dir", tmp_path / "model", "--input_file", lines)
    assert command(*predict, *flags, "--never_stop_early")[1].splitlines() == found


def test_the_choice_is_printed_with_what_is_left_out(notices, tmp_path):
    fields = {"num_beams": 2, "max_length": 7, "typical_p": 0.25, "min_length": "long"}
    imported("t5", tmp_path, **fields).generate("over", repetition_penalty=1.5)
    text = "\n".join(notices)
    assert re.search("by beam search, with beam_size=2, max_length=7.* from generation_conf", text)
    assert "asks for typical_p=0.25, which decoding here leaves out" in text
    assert "is not applied: min_length='long' must be a whole number" in text


def test_the_models_min_p_applies_to_its_sampling(notices, tmp_path):
    """At 1.0, min-p leaves only the likeliest token, however high the temperature is."""
    model = imported("t5", tmp_path, do_sample=True, temperature=50.0, min_p=1.0, max_length=7)
    greedy = model.generate(PROMPTS, temperature=0)
    assert model.generate(PROMPTS, seed=1) == greedy
    assert model.generate(PROMPTS, seed=1, min_p=0) != greedy
    assert "leaves out" not in "\n".join(notices)


def test_a_calls_own_settings_are_never_refused_because_of_the_models(summarizer):
    def generate(**options):
        return summarizer.generate(PROMPTS[4], **options)

    searched, greedy = CASES["bart", "summary"]["outputs"][4], generate(beam_size=1)
    assert generate(temperature=0) == searched != greedy
    assert "".join(generate(stream=True)) == generate(top_k=1) == greedy
    assert len(set(generate(num_return_sequences=5, seed=0))) == 5
    assert generate(n_best=2)[0].text == searched
    assert len(generate(n_best=5)) == 5
    # The model's least length, its ban on repeats and its greatest length each forbid these.
    assert generate(regex="a") == "a"
    assert generate(choices=["a" * 20]) == "a" * 20
    assert len(generate(min_new_tokens=20, logprobs=0).tokens) > 20
    assert len(generate(max_new_tokens=3, logprobs=0).tokens) == 3
    with pytest.raises(UsageError, match="are two forms of length penalty"):
        generate(alpha=1.0, length_penalty=1.0)


@pytest.mark.long
def test_gin_outranks_the_models_file(summarizer):
    bound = MtfModel(
        summarizer.model_dir, extra_gin_bindings=["Bitransformer.decode.beam_size = 1"]
    )
    assert bound.generate(PROMPTS) == summarizer.generate(PROMPTS, beam_size=1)
    assert bound.generate(PROMPTS) != summarizer.generate(PROMPTS)


def test_a_model_that_asks_to_sample_does_so_except_in_an_evaluation(tmp_path):
    asked = {"temperature": 3.0, "top_p": 0.9}
    model = imported("qwen2", tmp_path, do_sample=True, max_new_tokens=8, **asked)
    expected = tiny_models.expected_of("qwen2")
    plain = MtfModel.from_pretrained(tiny_models.folder_of("qwen2"))
    samples = model.generate(PROMPTS, seed=1)
    assert samples == plain.generate(PROMPTS, seed=1, max_new_tokens=8, top_k=50, **asked)
    greedy = model.generate(expected["prompts"], temperature=0, max_new_tokens=expected["steps"])
    assert greedy == expected["outputs"]

    pairs = zip(PROMPTS, model.generate(PROMPTS, temperature=0), strict=True)
    rows = [{"inputs": prompt, "targets": answer} for prompt, answer in pairs]
    task = register_task("greedy_answers", validation=rows, metrics=["accuracy"])
    assert model.eval(task)["accuracy"] == 100
    assert model.eval(task, temperature=3.0, seed=1)["accuracy"] < 100


def test_fine_tuning_drops_the_sources_lengths_and_keeps_its_search(tmp_path):
    fields = {"num_beams": 2, "min_length": 9, "max_length": 11}
    settings = {"batch_size": 4, "learning_rate_schedule": 1e-9}
    model = MtfModel(tmp_path / "run", **settings)
    model.finetune(toy.task(tmp_path, [("over", "g")]), 1, asking("t5", tmp_path, **fields))
    plain = MtfModel.from_pretrained(tiny_models.folder_of("t5"))
    assert model.generate(PROMPTS[:2]) == plain.generate(PROMPTS[:2], beam_size=2)
    model.export(tmp_path / "out", format="huggingface")
    exported = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert [exported.get(name) for name in fields] == [2, None, 513]

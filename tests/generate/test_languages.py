"""`source_language` and `target_language`, against models whose own files name those languages."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import toy
from tiny_models import changed, expected_of, folder_of, in_transformers, read, tensors_in

from mtf_model import MtfModel, UsageError, register_task

TEXTS, TARGETS = (expected_of("nllb")[side] for side in ("inputs", "targets"))
CODES = {
    "m2m100": ("en", "de", "fr"),
    "nllb": ("eng_Latn", "deu_Latn", "fra_Latn"),
    "mbart": ("en_XX", "de_DE", "fr_XX"),
    "mbart50": ("en_XX", "de_DE", "fr_XX"),
}
KINDS = ["nllb", "mbart", toy.long("m2m100"), toy.long("mbart50")]


def pair(source, target):
    return {"source_language": source, "target_language": target}


def in_other_languages(kind, folder):
    """Returns a copy of a fixture whose files say French to English, and not English to German."""
    english, _, french = CODES[kind]
    copy = changed(kind, folder, "tokenizer_config.json", src_lang=french, tgt_lang=english)
    step = 1 if kind != "m2m100" else 3  # How far English's token comes after German's.
    for name in ("config.json", "generation_config.json"):
        fields = read(copy / name)
        field = "decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id"
        if fields.get(field):
            (copy / name).write_text(json.dumps({**fields, field: fields[field] + step}))
    return copy


@pytest.fixture(scope="module")
def nllb():
    return MtfModel.from_pretrained(folder_of("nllb"))


def scores_of(hypotheses):
    return [each.score for each in hypotheses]


@pytest.mark.parametrize("kind", KINDS)
@toy.estimator_if_long
def test_scores_and_outputs_are_transformers(kind, runtime, tmp_path):
    """The recorded results are for English to German, which this model's files do not say."""
    expected, folder = expected_of(kind), in_other_languages(kind, tmp_path)
    model = MtfModel.from_pretrained(folder, sequence_length=32, runtime=runtime)
    languages, steps = pair(*CODES[kind][:2]), {"max_new_tokens": expected["steps"]}
    scores, _ = model.score(TEXTS, TARGETS, **languages)
    np.testing.assert_allclose(scores, expected["scores"], 0, 1e-4)
    found = model.generate(TEXTS, return_scores=True, **languages, **steps)
    assert [each.text for each in found] == expected["outputs"]
    np.testing.assert_allclose(scores_of(found), expected["output_scores"], 0, 1e-4)
    unasked = model.generate(TEXTS, return_scores=True, **steps)
    assert not np.allclose(scores_of(unasked), scores_of(found), 0, 1e-2)


@pytest.mark.parametrize("kind", ["nllb", *map(toy.long, ("mbart", "m2m100", "mbart50"))])
def test_a_step_is_transformers_and_the_run_keeps_its_languages(kind, tmp_path):
    expected, (english, german, _) = expected_of(kind), CODES[kind]
    settings = {**toy.SGD, "learning_rate_schedule": expected["rate"], "batch_size": 2}
    settings["extra_gin_bindings"] = ["Layers.loss = 'masked_mean'", "Unitransformer.z_loss = 0.0"]
    lengths = dict(zip(("inputs", "targets"), expected["training_lengths"], strict=True))
    task = toy.task(tmp_path, expected["training"], **pair("English", "de"))
    model = MtfModel(tmp_path / "run", sequence_length=lengths, **settings)
    model.finetune(task, 1, in_other_languages(kind, tmp_path))

    model = MtfModel(tmp_path / "run")
    folder = pathlib.Path(model.export(tmp_path / "out", format="huggingface"))
    toy.assert_close(tensors_in(folder), tensors_in(folder_of(kind), "stepped.safetensors"), 1e-4)
    config = read(folder / "tokenizer_config.json")
    assert (config["src_lang"], config["tgt_lang"]) == (english, german)
    generation = read(folder / "generation_config.json")
    assert read(folder_of(kind) / "generation_config.json").items() <= generation.items()
    assert model.score(TEXTS, TARGETS) == model.score(TEXTS, TARGETS, **pair(english, german))


@pytest.mark.parametrize("options", [{}, {"beam_size": 2}, {"prefix": "b"}], ids=str)
def test_each_row_may_have_its_own_languages(options, nllb):
    pairs = [("en", "de"), ("fr", "zh"), ("en", "fr")]
    options = {"return_scores": True, "max_new_tokens": 4, **options}
    rows = [{"from": a, "to": b, "text": TEXTS[0]} for a, b in pairs]
    together = nllb.generate(rows, **pair("{from}", "{to}"), **options)
    alone = [nllb.generate(TEXTS[0], **pair(*each), **options) for each in pairs]
    np.testing.assert_allclose(scores_of(together), scores_of(alone), 0, 1e-4)
    assert len({round(score, 3) for score in scores_of(alone)}) == 3


def test_training_on_columns_with_a_new_language(tmp_path, command, request):
    rows = [("a fox", "rot", "deu_Latn"), ("a fox", "wei", "gsw_Latn")]
    data, run = tmp_path / "rows.csv", tmp_path / "run"
    data.write_text("to,source,target\n" + "".join(f"{c},{a},{b}\n" for a, b, c in rows * 2))
    flags = ["--model_dir", run, "--pretrained", folder_of("nllb"), "--data", data]
    flags += ["--source_language", "en", "--target_language", "{to}", "--steps", 150]
    flags += ["--learning_rate", 0.05, "--batch_size", 2, "--sequence_length", 16]
    status, _, error = command("train", *flags)
    assert status == 2
    assert "--add_tokens gsw_Latn" in error
    assert command("train", *flags, "--add_tokens", "gsw_Latn")[0] == 0
    assert (
        command("predict", "--model_dir", run, "--input_file", data)[1].split()
        == ["rot", "wei"] * 2
    )
    results = json.loads(command("eval", "--model_dir", run, "--data", data, "--json")[1])
    assert results["accuracy"] == 100
    with pytest.raises(UsageError, match="takes each row's language from a column"):
        MtfModel(run).generate("a fox")
    folder = MtfModel(run).export(tmp_path / "out", format="huggingface", target_language="gsw")
    assert MtfModel.from_pretrained(folder).generate("a fox") == "wei"
    if request.config.getoption("--long"):
        python = request.getfixturevalue("torch_python")
        found = in_transformers(python, folder, "nllb", inputs=["a fox"], targets=["wei"])
        assert found["outputs"] == ["wei"]


def test_languages_choose_a_translation_memorys_columns(nllb, tmp_path):
    def unit(**texts):
        sides = (f'<tuv xml:lang="{k}-{k.upper()}"><seg>{v}</seg></tuv>' for k, v in texts.items())
        return f"<tu>{''.join(sides)}</tu>"

    units = unit(de="ein", fr="un", en="a") + unit(en="b", de="b") + unit(en="dog", fr="chien")
    (path := tmp_path / "memory.tmx").write_text(f"<tmx><body>{units}</body></tmx>")
    languages = pair("fra_Latn", "eng_Latn")
    task = register_task("memory", validation=path, **languages)
    scores, targets = nllb.score(mixture_or_task_name=task)
    assert targets == ["a", "dog"]
    np.testing.assert_allclose(
        scores, nllb.score(["un", "chien"], targets, **languages)[0], 0, 1e-4
    )


def test_t5s_task_prefix_follows_from_the_languages(tmp_path):
    tasks = {"translation_en_to_de": {"prefix": "into german: "}}
    folder = changed("t5", tmp_path, task_specific_params=tasks)
    model = MtfModel(tmp_path / "run")
    model.import_pretrained(folder)
    shutil.rmtree(folder)

    def score(text, **languages):
        return model.score([text], ["z"], **languages)

    assert score("over", target_language="de") == score("into german: over") != score("over")
    assert score("over", **pair("fra", "cs")) == score("translate French to Czech: over")
    with pytest.raises(UsageError, match=r"no task from en to cs\. It translates en to de"):
        model.generate("over", target_language="cs")


@pytest.mark.long
def test_a_saved_model_puts_the_task_prefix_before_its_texts(tmp_path):
    model = MtfModel.from_pretrained(folder_of("t5"), sequence_length=64)
    options = {**pair("en", "de"), "max_new_tokens": 6}
    served = toy.tf.saved_model.load(model.export(tmp_path, **options))
    outputs = served.signatures["serving_default"](inputs=toy.tf.constant(TEXTS))["outputs"]
    expected = model.generate(TEXTS, **options)
    assert [text.decode() for text in outputs.numpy()] == expected
    assert expected != model.generate(TEXTS, max_new_tokens=6)


@pytest.mark.parametrize(
    ("languages", "message"),
    [
        (pair("en", "deu_Latin"), "target_language='deu_Latin' is not .* nearest are deu_Latn"),
        (pair("zho_Hant", "de"), "source_language='zho_Hant' is not .* nearest are zho_Hans"),
        (pair("en", ""), "must be a language's code"),
        (pair("en", "{to}"), "from a column, which a text alone lacks"),
    ],
)
def test_refusals(languages, message, nllb):
    with pytest.raises(UsageError, match=message):
        nllb.generate("a fox", **languages)


def test_a_language_model_has_no_languages():
    with pytest.raises(UsageError, match="Ask for the translation in a --template"):
        MtfModel.from_pretrained(folder_of("llama")).generate("red", **pair("en", "de"))

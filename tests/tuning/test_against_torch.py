"""LoRA against PEFT, in both directions, and the other objectives against formulas in PyTorch."""

import json
import pathlib
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import toy

from mtf_model import MtfModel, UsageError, register_task

RATE, BETA, TEMPERATURE, WEIGHT = 0.5, 0.3, 3.0, 0.7
# Two prompts fill a row, so these make one batch of four rows, the last of them half empty.
PROMPTS = ["red cat", "blue dog", "green fox", "cat dog", "fox red", "dog blue", "red green"]
CHOSEN = ["rot katze", "blau", "gruen fuchs rot", "hund", "fuchs rot", "hund blau blau", "rot"]
REJECTED = ["hund", "rot hund katze", "blau", "katze katze", "gruen", "rot", "fuchs gruen blau"]
PAIRS = list(zip(PROMPTS, CHOSEN, strict=True))
ONE_BATCH = {
    **toy.SGD,
    "learning_rate_schedule": RATE,
    "batch_size": 4,
    "sequence_length": {"inputs": 6, "targets": 8},
    "log_every": 1,
    "save_every": 1,
}
DECODERS = toy.FIXTURES / "decoders"
OTHER_FAMILIES = {
    **dict.fromkeys(("qwen3", "gemma2", "gemma3", "gemma3_vision", "gpt_neox"), DECODERS),
    **dict.fromkeys(
        ("bart", "t5gemma", "nllb", "mbart50", "pegasus"), toy.FIXTURES / "encoder_decoders"
    ),
}
# The base, and the options of PEFT's LoraConfig.
THEIRS = {
    "t5": ("t5", {"r": 2, "lora_alpha": 5, "target_modules": ["q", "v", "wo"]}),
    "t5, mixed": (
        "t5",
        {
            "r": 2,
            "use_rslora": True,
            "target_modules": ["k", "wi"],
            "rank_pattern": {"wi": 3},
            "alpha_pattern": {"wi": 2},
            "modules_to_save": ["final_layer_norm"],
        },
    ),
    "gpt2": ("gpt2", {"r": 2, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "llama": ("llama", {"r": 3, "use_rslora": True, "target_modules": "all-linear"}),
    **{name: (name, {"r": 2, "target_modules": "all-linear"}) for name in OTHER_FAMILIES},
}
# These reach the token tables. GPT-2, T5, BART and Qwen2 tie them, and Llama does not.
WORDS = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
THEIRS |= {
    "llama, head": ("llama", {"r": 2, "target_modules": ["q_proj", "lm_head"]}),
    "llama, embedding": ("llama", {"r": 2, "target_modules": ["embed_tokens"]}),
    "llama, velora": ("llama", {"r": 2, "target_modules": ["q_proj"], "velora_config": {}}),
    "qwen2, saved embedding": ("qwen2", WORDS),
    "qwen2, saved and tied": ("qwen2", {**WORDS, "ensure_weight_tying": True}),
    "qwen2, new token": ("qwen2", {**WORDS, "new_token": "katze"}),
    "qwen2, tied adapters": (
        "qwen2",
        {"r": 2, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "gpt2, tables": ("gpt2", {"r": 2, "target_modules": ["wte", "wpe", "lm_head"]}),
    "gpt_neox, head": ("gpt_neox", {"r": 2, "target_modules": ["dense", "lm_head"]}),
    "t5, tables": ("t5", {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}),
    "t5, saved head": ("t5", {"r": 2, "target_modules": ["q"], "modules_to_save": ["lm_head"]}),
    "bart, tables": ("bart", {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}),
}
OURS = {
    "t5": {"lora_rank": 2, "lora_targets": "q,EncDecAttention/o", "lora_also_train": "embed|norm"},
    "gpt2": {
        "lora_rank": 2,
        "lora_targets": "q,v,wo",
        "lora_rank_stabilized": True,
        "lora_also_train": "/embedding",
    },
    "llama": {"lora_rank": 2, "lora_alpha": 3, "lora_also_train": "logits"},
    "mistral": {"lora_rank": 2, "lora_targets": "q,logits"},
    **{name: {"lora_rank": 2, "lora_also_train": "norm"} for name in OTHER_FAMILIES},
    "gpt_neox": {"lora_rank": 2, "lora_targets": "q,v,wo", "lora_also_train": "logits"},
}
SPLITS = [
    {"mesh_shape": "batch:2,model:2", "microbatches": 2},
    toy.long({"runtime": "estimator", "mesh_shape": "model:2"}),
    toy.long({}),
    toy.long({"mesh_shape": "batch:2", "fully_sharded": True, "layers": {"recompute": "full"}}),
    toy.long({"runtime": "estimator", "microbatches": 2}),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("torch")


@pytest.fixture(scope="module")
def bases(root, data, untrained):
    """Hugging Face folders. The teacher is wider and deeper than the other T5."""
    teacher = toy.model(root / "wide", data, ["num_layers = 2", "d_model = 48"], seed=1)
    teacher.train("toy", 0)
    return {
        "t5": MtfModel(untrained).export(root / "t5", format="huggingface"),
        "teacher": teacher.export(root / "teacher", format="huggingface"),
        **{name: str(DECODERS / name) for name in ("gpt2", "llama", "mistral", "qwen2")},
        **{name: str(folder / name) for name, folder in OTHER_FAMILIES.items()},
    }


@pytest.fixture(scope="module")
def pairs():
    return register_task("pairs", train=PAIRS)


@pytest.fixture(scope="module")
def ours(root, bases, pairs, request):
    models = {}
    for name in OURS if request.config.getoption("--long") else ["gpt2"]:
        sizes, options = {"batch_size": 4, "sequence_length": 16}, OURS[name]
        models[name] = MtfModel(root / f"ours-{name}", learning_rate=0.03, **sizes, **options)
        models[name].finetune(pairs, 3, bases[name])
    return models


@pytest.fixture(scope="module")
def theirs(torch_python, root, bases, ours, request):
    """All that PyTorch computes, in one process since it starts slowly."""
    triples = list(zip(PROMPTS, CHOSEN, REJECTED, strict=True))
    calls = {
        "dpo": ["dpo", bases["t5"], triples, BETA, RATE, 2, root / "dpo.safetensors"],
        "distil": [
            *("distil", bases["t5"], bases["teacher"], PAIRS, TEMPERATURE, WEIGHT, RATE),
            root / "distil.safetensors",
        ],
    }
    for name, (base, options) in THEIRS.items():
        if name in OTHER_FAMILIES and not request.config.getoption("--long"):
            continue
        rate = RATE if name == "t5" else None
        calls[name] = ["make_adapter", bases[base], root / f"peft-{name}", options, PAIRS, rate]
    for name, model in ours.items():
        calls[f"ours {name}"] = ["load_adapter", model.export(format="peft"), PAIRS]
    return in_torch(torch_python, calls)


def in_torch(python, calls):
    script = pathlib.Path(__file__).with_name("in_torch.py")
    command = [python, script, json.dumps(calls, default=str)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def scores_of(model, base):
    return model.score(None if (DECODERS / base).exists() else PROMPTS, CHOSEN)[0]


def assert_same_change(before, ours, theirs):
    """Compares what steps changed in each tensor. That is known only to the weights' last place."""
    before, ours, theirs = map(safetensors.numpy.load_file, (before, ours, theirs))
    assert ours.keys() == theirs.keys() == before.keys()
    for name, start in before.items():
        size = toy.rms(theirs[name] - start)
        assert size > 0, name
        allowed = 1e-4 * size + 2 * np.spacing(np.abs(start).max())
        np.testing.assert_allclose(ours[name], theirs[name], 0, allowed, err_msg=name)


@pytest.mark.parametrize("name", [name if name == "gpt2" else toy.long(name) for name in OURS])
def test_peft_loads_our_adapters_and_scores_alike(name, ours, theirs, bases, tmp_path):
    scores = scores_of(MtfModel(ours[name].model_dir, sequence_length=32), name)
    np.testing.assert_allclose(theirs[f"ours {name}"], scores, 0, 1e-4)
    plain = MtfModel(tmp_path, batch_size=4, sequence_length=32)
    plain.import_pretrained(bases[name])
    assert np.abs(np.subtract(scores_of(plain, name), scores)).max() > 0.1


@pytest.mark.parametrize(
    "name", [toy.long(name) if name in OTHER_FAMILIES else name for name in THEIRS]
)
def test_pefts_adapters_import_and_score_alike(name, theirs, root, tmp_path):
    model = MtfModel(tmp_path, batch_size=4, sequence_length=32)
    model.import_pretrained(root / f"peft-{name}")
    np.testing.assert_allclose(scores_of(model, THEIRS[name][0]), theirs[name], 0, 1e-4)


def test_an_adapter_brings_its_chat_template(theirs, root):
    model = MtfModel.from_pretrained(root / "peft-qwen2, new token")
    options = {"max_new_tokens": 4, "return_scores": True}
    as_a_chat = model.generate([[{"role": "user", "content": "red cat"}]], **options)
    assert as_a_chat == model.generate(["red cat katze"], template=False, **options)


def test_an_adapter_opens_with_its_bases_config_beside_it(theirs, root, bases, tmp_path):
    folder = shutil.copytree(root / "peft-llama", tmp_path / "adapter")
    shutil.copy(f"{bases['llama']}/config.json", folder)
    model = MtfModel.from_pretrained(folder)
    np.testing.assert_allclose(scores_of(model, "llama"), theirs["llama"], 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "now", "formerly"),
    [
        ("gpt_neox, head", "lm_head.", "embed_out."),
        toy.long("gemma3_vision", "model.language_model.", "language_model.model."),
    ],
)
def test_an_adapter_from_transformers_4_imports(name, now, formerly, theirs, root, tmp_path):
    path = shutil.copytree(root / f"peft-{name}", tmp_path / "old") / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    older = {key.replace(now, formerly): value for key, value in tensors.items()}
    assert older.keys() != tensors.keys()
    safetensors.numpy.save_file(older, path)
    model = MtfModel.from_pretrained(path.parent)
    np.testing.assert_allclose(scores_of(model, THEIRS[name][0]), theirs[name], 0, 1e-4)


@pytest.mark.parametrize("variant", ["kasa_config", "monteclora_config"])
def test_a_variant_of_lora_is_refused_by_its_name(variant, theirs, root, tmp_path):
    config = shutil.copytree(root / "peft-llama", tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), variant: {"beta": 1}}))
    with pytest.raises(UsageError, match=f"has {variant}=.* merge_and_unload"):
        MtfModel(tmp_path / "run").import_pretrained(config.parent)


def test_an_imported_adapter_is_exported_as_it_was(theirs, root, tmp_path):
    model = MtfModel(tmp_path)
    model.import_pretrained(root / "peft-llama")
    folders = (pathlib.Path(model.export(format="peft")), root / "peft-llama")
    tensors = (safetensors.numpy.load_file(f / "adapter_model.safetensors") for f in folders)
    toy.assert_close(*tensors, 0)
    ours, original = (json.loads((f / "adapter_config.json").read_text()) for f in folders)
    for field in ("base_model_name_or_path", "r", "lora_alpha", "use_rslora"):
        assert ours[field] == original[field]


@pytest.mark.parametrize(
    "options", [*SPLITS, toy.long({"pipeline_stages": 2, "microbatches": 2})], ids=str
)
def test_a_step_of_lora_is_pefts(options, theirs, root, pairs, tmp_path):
    plain = ["Layers.loss = 'masked_mean'", "Unitransformer.z_loss = 0.0"]
    model = MtfModel(tmp_path, extra_gin_bindings=plain, **ONE_BATCH, **options)
    model.finetune(pairs, 1, root / "peft-t5")
    folders = (root / "peft-t5", model.export(format="peft"), root / "peft-t5-stepped")
    assert_same_change(*(f"{folder}/adapter_model.safetensors" for folder in folders))


def assert_resumes_exactly(model, task, source):
    """Repeats the second of two steps."""
    whole = toy.tensors(model.model_dir)
    assert not any(name.startswith(("teacher", "reference")) for name in whole)
    for path in pathlib.Path(model.model_dir).glob("model.ckpt-2.*"):
        path.unlink()
    model.finetune(task, 2, source)
    toy.assert_close(toy.tensors(model.model_dir), whole, 0)


def assert_same_weights(model, step, bases, expected):
    ours = model.export(checkpoint_step=step, format="huggingface")
    assert_same_change(f"{bases['t5']}/model.safetensors", f"{ours}/model.safetensors", expected)


@pytest.mark.parametrize("options", SPLITS, ids=str)
def test_dpo_follows_its_formula_and_resumes(options, theirs, root, bases, tmp_path):
    columns = zip(PROMPTS, CHOSEN, REJECTED, strict=True)
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in columns]
    task = register_task("preferences", train=rows, objective="dpo")
    # The model's dropout must play no part.
    dropout = ["dropout_rate = 0.5"]
    model = MtfModel(tmp_path, dpo_beta=BETA, extra_gin_bindings=dropout, **ONE_BATCH, **options)
    model.finetune(task, 2, bases["t5"])
    assert toy.logged(tmp_path, "examples") == [7, 14]
    names = ("objective", "objective/reward_margin", "objective/reward_accuracy")
    logged = np.transpose([toy.logged(tmp_path, name) for name in names])
    # At the first step every margin is 0, but for rounding, which then decides the accuracy.
    np.testing.assert_allclose(logged[0, :2], [np.log(2), 0], 0, 1e-5)
    np.testing.assert_allclose(logged[1], theirs["dpo"][1], 0, 1e-5)
    assert_same_weights(model, 2, bases, root / "dpo.safetensors")
    assert_resumes_exactly(model, task, bases["t5"])


@pytest.mark.parametrize("options", SPLITS, ids=str)
def test_distillation_follows_its_formula_and_resumes(
    options, theirs, root, bases, pairs, tmp_path
):
    teaching = {"teacher_temperature": TEMPERATURE, "teacher_weight": WEIGHT}
    model = MtfModel(tmp_path, teacher=bases["teacher"], **teaching, **ONE_BATCH, **options)
    model.finetune(pairs, 2, bases["t5"])
    logged = [toy.logged(tmp_path, n)[0] for n in ("objective", "objective/teacher_divergence")]
    np.testing.assert_allclose(logged, theirs["distil"], 0, 1e-5)
    assert_same_weights(model, 1, bases, root / "distil.safetensors")
    assert_resumes_exactly(model, pairs, bases["t5"])
    assert not list(tmp_path.glob("frozen*"))
    with pytest.raises(UsageError, match=r"was trained with teacher=.* Give that model again"):
        MtfModel(tmp_path).train(pairs, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh_shape": "batch:2,model:2", "microbatches": 4, "grpo_clip": 0.2},
        {"microbatches": 1},
    ],
    ids=str,
)
def test_grpo_follows_its_formula(options, torch_python, bases, tmp_path):
    steps = []

    def words(prompts, outputs):
        # One prompt's rewards are all equal, so its tokens count only in the denominator.
        rewards = [(p != PROMPTS[0]) * len(o) for p, o in zip(prompts, outputs, strict=True)]
        groups = (slice(n, n + 4) for n in range(0, len(outputs), 4))
        steps.append([(prompts[group][0], outputs[group], rewards[group]) for group in groups])
        return rewards

    task = register_task("prompts", [{"text": p} for p in PROMPTS], objective="grpo", reward=words)
    sampling = {"temperature": TEMPERATURE, "choices": sorted(set(CHOSEN))}
    settings = {**ONE_BATCH, "batch_size": None, "group_size": 4, "prompts_per_step": 7}
    dropout = ["dropout_rate = 0.5"]
    model = MtfModel(
        tmp_path,
        kl_weight=BETA,
        sampling=sampling,
        extra_gin_bindings=dropout,
        **settings,
        **options,
    )
    model.finetune(task, 2, bases["t5"])
    path = tmp_path / "grpo.safetensors"
    call = ["grpo", bases["t5"], steps, TEMPERATURE, BETA, RATE, path]
    expected = in_torch(torch_python, {"losses": call})["losses"]
    np.testing.assert_allclose(toy.logged(tmp_path, "objective"), expected, 0, 1e-5)
    assert_same_weights(model, 2, bases, path)
    assert max(toy.logged(tmp_path, "objective/sampler_gap")) < 1e-5

"""A family that a user registers is imported and exported as ours are."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
import toy
from t5_folders import KINDS, random_tensors, write_folder

from mtf_model import MtfModel, UsageError
from mtf_model.architectures import Architecture, Correspondence, protocol, register
from mtf_model.architectures.t5 import T5Architecture
from mtf_model.io.json_files import WHOLE_NUMBER
from mtf_model.tokenizers.plain import ByteVocabulary

ROWS, WIDTH, HIDDEN = 259, 8, 6
DENSE = "transformer/block_000/layer_000/DenseReluDense"


@dataclasses.dataclass
class Gated(Architecture):
    """Predicts each byte from the one before, through one gated layer whose inputs are fused."""

    name, model_types, network_type = "Gated", ("gated",), "lm"
    config_fields = {"width": WHOLE_NUMBER}  # noqa: RUF012

    width: int
    hidden: int

    def as_gin(self):
        return f"""
run.model_type = 'lm'
d_model = {self.width}
d_ff = {self.hidden}
num_layers = 1
make_layer_stack.layers = [@DenseReluDense]
DenseReluDense.activation = ['relu', 'linear']
LayerStack.sublayers_per_layer = [@sublayer_call_layer, @sublayer_residual]
LayerStack.sublayers_final = []
Unitransformer.positional_embedding = False
Unitransformer.shared_embedding_and_softmax_weights = False"""

    def tensors(self):
        yield Correspondence("embed", "transformer/embedding")
        yield Correspondence("gate_up", f"{DENSE}/wi_0/kernel", transposed=True)
        yield Correspondence("gate_up", f"{DENSE}/wi_1/kernel", transposed=True)
        yield Correspondence("down", f"{DENSE}/wo/kernel", transposed=True)
        yield Correspondence("head", "transformer/logits/kernel", transposed=True)

    @classmethod
    def from_config(cls, config, source):
        return cls(config["width"], config["hidden"])

    def read_vocabulary(self, folder, tensors, source):
        return ByteVocabulary()

    @classmethod
    def from_model(cls, model):
        return cls(*model.shapes[f"{DENSE}/wi_0/kernel"])

    def as_config(self):
        return {"model_type": "gated", **dataclasses.asdict(self)}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    ours = {name: f for name, f in protocol._FAMILIES.items() if name.startswith("mtf_model.")}
    monkeypatch.setattr(protocol, "_FAMILIES", ours)


@pytest.fixture
def theirs(tmp_path):
    shapes = {"gate_up": (2 * HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    shapes.update(dict.fromkeys(("embed", "head"), (ROWS, WIDTH)))
    generator = np.random.default_rng(0)
    tensors = {n: generator.normal(0, 0.5, s).astype(np.float32) for n, s in shapes.items()}
    config = {"model_type": "gated", "width": WIDTH, "hidden": HIDDEN}
    (folder := tmp_path / "theirs").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder, config, tensors


def test_a_users_family_scores_as_its_formula_does_and_exports_every_tensor(theirs, tmp_path):
    folder, config, w = theirs
    model = MtfModel(tmp_path / "run", sequence_length=8)
    with pytest.raises(UsageError, match=r"has model_type 'gated'\. Only .*gpt2, .* models"):
        model.import_pretrained(folder)
    register(Gated)
    model.import_pretrained(folder)

    ids = [byte + 3 for byte in b"seam"]
    x = w["embed"][[0, *ids[:-1]]].astype(np.float64)
    gate, up = np.split(x @ w["gate_up"].T, 2, -1)
    logits = (x + np.maximum(gate, 0) * up @ w["down"].T) @ w["head"].T
    expected = (logits[range(4), ids] - np.log(np.exp(logits).sum(-1))).sum()
    np.testing.assert_allclose(model.score(targets=["seam"])[0], [expected], 0, 1e-4)

    model.export(tmp_path / "out", format="huggingface")
    toy.assert_close(safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors"), w, 0)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config

    other = MtfModel(
        tmp_path / "run", extra_gin_bindings="DenseReluDense.activation = ['gelu', 'linear']"
    )
    with pytest.raises(UsageError, match=r"for GPT-2, .* tokenizer; .*for Gated, it has .*'gelu'"):
        other.export(tmp_path / "no", format="huggingface")


def test_a_users_family_has_its_config_and_tensors_checked(theirs, tmp_path):
    folder, config, tensors = theirs
    register(Gated)
    safetensors.numpy.save_file({**tensors, "extra": tensors["down"]}, folder / "model.safetensors")
    with pytest.raises(UsageError, match="no place for 1 tensor, such as extra"):
        MtfModel(tmp_path / "run").import_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({**config, "width": "8"}))
    with pytest.raises(UsageError, match="width is '8', and must be a whole number"):
        MtfModel(tmp_path / "run").import_pretrained(folder)


def test_a_subclass_takes_the_configs_that_it_recognizes_from_its_base(data, tmp_path):
    @register
    class OnBytes(T5Architecture):
        @classmethod
        def recognizes(cls, config):
            return config.get("tokenizer_class") == "ByT5Tokenizer"

        def read_vocabulary(self, folder, tensors, source):
            return ByteVocabulary()

    byt5 = {**KINDS["t5 1.1"], "vocab_size": 384, "tokenizer_class": "ByT5Tokenizer"}
    for kind, config in (("sentencepiece", KINDS["t5 1.1"]), ("bytes", byt5)):
        folder = write_folder(tmp_path / kind, data, config, random_tensors(config))
        MtfModel(folder / "run").import_pretrained(folder)
        manifest = json.loads((folder / "run" / "mtf_model.json").read_text())
        assert manifest["vocabulary"]["targets"]["kind"] == kind


def test_an_unfinished_family_is_refused_by_what_it_lacks():
    class Unfinished(Architecture):
        name = "Unfinished"

    with pytest.raises(UsageError, match="lacks model_types, network_type, as_config, as_gin"):
        register(Unfinished)
    with pytest.raises(UsageError, match="Give a subclass of Architecture"):
        register(dict)

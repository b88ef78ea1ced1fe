"""Hugging Face folders of tiny T5 models with random weights."""

import json
import shutil

import ml_dtypes
import numpy as np
import safetensors.numpy

SIZES = {
    "d_model": 16,
    "d_ff": 24,
    "d_kv": 4,
    "num_heads": 3,
    "num_layers": 1,
    "num_decoder_layers": 2,
}
KINDS = {
    "t5": {"model_type": "t5", "vocab_size": 128},
    "t5 1.1": {
        "model_type": "t5",
        "vocab_size": 20,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    "mt5": {"model_type": "mt5", "vocab_size": 128},
}


def random_tensors(config):
    is_gated = config != KINDS["t5"]
    shapes = {"shared.weight": (config["vocab_size"], 16)}
    if is_gated:
        shapes["lm_head.weight"] = shapes["shared.weight"]
    for stack, blocks in (("encoder", 1), ("decoder", 2)):
        shapes[f"{stack}.final_layer_norm.weight"] = (16,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, 3)
        layers = ["SelfAttention", *["EncDecAttention"] * (stack == "decoder"), "DenseReluDense"]
        for block in range(blocks):
            for number, layer in enumerate(layers):
                at = f"{stack}.block.{block}.layer.{number}"
                shapes[f"{at}.layer_norm.weight"] = (16,)
                matrices = {"q": (12, 16), "k": (12, 16), "v": (12, 16), "o": (16, 12)}
                if layer == "DenseReluDense":
                    matrices = dict.fromkeys(["wi_0", "wi_1"] if is_gated else ["wi"], (24, 16))
                    matrices["wo"] = (16, 24)
                shapes.update({f"{at}.{layer}.{m}.weight": shape for m, shape in matrices.items()})
    generator = np.random.default_rng(0)
    return {k: generator.normal(0, 0.4, s).astype(ml_dtypes.bfloat16) for k, s in shapes.items()}


def write_folder(folder, data, config, tensors):
    """Writes a model in two shards."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**SIZES, **config}))
    shutil.copy(data / "words.model", folder / "spiece.model")
    shard_of = {
        name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)
    }
    for shard in set(shard_of.values()):
        part = {name: value for name, value in tensors.items() if shard_of[name] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder

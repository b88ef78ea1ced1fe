"""Writes SmolLM2 as a GGUF file in Q8_0, for llama.cpp, whose packages leave out its converter."""

import json
import pathlib

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 of the weights.
import numpy as np
import safetensors.numpy

_ARCHITECTURE, _Q8 = gguf.MODEL_ARCH.LLAMA, gguf.GGMLQuantizationType.Q8_0


def write(name: str, path: pathlib.Path) -> pathlib.Path:
    def fetched(file: str) -> pathlib.Path:
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file))

    config = json.loads(fetched("config.json").read_text())
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads(fetched("tokenizer.json").read_text("utf-8"))
    ids, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(ids))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(_ARCHITECTURE, config["num_hidden_layers"])
    channels = config["hidden_size"] // config["num_attention_heads"]
    for theirs, weight in safetensors.numpy.load_file(fetched("model.safetensors")).items():
        own, values = names.get_name(theirs, [".weight"]), weight.astype(np.float32)
        if "q_proj" in theirs or "k_proj" in theirs:
            # llama.cpp rotates neighbouring channels together, and transformers a head's halves.
            halves = values.reshape(-1, 2, channels // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(own, values)
        else:
            writer.add_tensor(own, gguf.quantize(values, _Q8), raw_dtype=_Q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Records what transformers computes for decoder-only models. Run it with a Python that has torch.

`write tests/fixtures/decoders` saves a tiny random model of each family, with its scores, its
greedy tokens and its weights after one SGD step. `run FOLDER` reads `texts`, `prompts` and `steps`
as JSON from standard input, and prints the same results for any model.
"""

import argparse
import json
import pathlib
import sys
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

LETTERS = "abcdefghijklmnopqrstuvwxyz "
START, END = "<s>", "<|endoftext|>"
TEXTS = ["the quick brown fox jumps", "over", "a lazy dog", "z"]
PROMPTS = ["the quick brown", "a", "lazy d"]
STEPS = 10
# With their end tokens, these fill two rows of 20 exactly.
TRAINING = ["red apple", "blue jays", "green fig", "white owl"]
RATE = 0.5

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED_FROM = {"rope_theta": 50.0, "original_max_position_embeddings": 32}
MODELS = {
    "llama": {
        **SIZES,
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {**LLAMA3, **SCALED_FROM},
    },
    "mistral": {
        **SIZES,
        "num_key_value_heads": 1,
        "sliding_window": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    },
    "qwen2": {
        **SIZES,
        "head_dim": 8,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, **SCALED_FROM},
    },
    "qwen3": {**SIZES, "num_key_value_heads": 4, "head_dim": 6, "rms_norm_eps": 0.01},
    "gpt2": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64},
}


def results(folder: str, texts: list[str], prompts: list[str], steps: int) -> dict[str, Any]:
    """Returns each text's log-likelihood after its first token, and each prompt's continuation."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def ids_of(text: str) -> list[int]:
        start = [model.config.bos_token_id] if model.config.model_type == "gpt2" else []
        return start + tokenizer(text).input_ids

    found: dict[str, Any] = {"texts": texts, "prompts": prompts, "steps": steps}
    found["scores"] = [log_probs(model, ids_of(text)).sum().item() for text in texts]
    found["lengths"] = [len(ids_of(text)) - 1 for text in texts]
    found["outputs"], found["output_scores"] = [], []
    for prompt in map(ids_of, prompts):
        options = {"max_new_tokens": steps, "do_sample": False, "repetition_penalty": 1.0}
        whole = model.generate(torch.tensor([prompt]), **options)[0].tolist()
        found["outputs"].append(tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True))
        found["output_scores"].append(log_probs(model, whole)[len(prompt) - 1 :].sum().item())
    return found


def log_probs(model: Any, ids: list[int]) -> Any:
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def make_tokenizer(has_start: bool) -> Any:
    """Returns a tokenizer of letters, in which the ids 0 and 1 are ordinary tokens."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: n for n, letter in enumerate(LETTERS)}, [])
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([START, END, "<end>"])
    if has_start:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{START} $A", special_tokens=[(START, tokenizer.token_to_id(START))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=START,
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}",
    )


def write(folder: pathlib.Path, kind: str) -> None:
    torch.manual_seed(0)
    has_start = kind in ("llama", "mistral")
    tokenizer = make_tokenizer(has_start)
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    config = transformers.AutoConfig.for_model(
        kind, **MODELS[kind], bos_token_id=start, eos_token_id=end
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.4)
        # Tokens that have no text are made unlikely, so that an output's text gives back its ids.
        model.get_output_embeddings().weight[len(LETTERS) :] *= 0.1
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)

    # A letter that the model writes becomes a second end token. One prompt ends with it too.
    letter = results(str(folder), [], PROMPTS[:1], STEPS)["outputs"][0][3]
    model.generation_config.update(eos_token_id=[LETTERS.index(letter), end])
    model.save_pretrained(folder)
    expected = results(str(folder), TEXTS, [*PROMPTS, f"my {letter}"], STEPS)
    expected.update(training=TRAINING, rate=RATE)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    first = [start] if kind == "gpt2" else []
    rows = [[*first, *tokenizer(text).input_ids, end] for text in TRAINING]
    (-torch.cat([log_probs(model, row) for row in rows]).mean()).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    stepped = {name: weight.detach() for name, weight in model.named_parameters()}
    safetensors.torch.save_file(stepped, folder / "stepped.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "run"))
    parser.add_argument("folder")
    arguments = parser.parse_args()
    if arguments.action == "run":
        print(json.dumps(results(arguments.folder, **json.load(sys.stdin))))
        return
    for kind in MODELS:
        write(pathlib.Path(arguments.folder, kind), kind)


if __name__ == "__main__":
    main()

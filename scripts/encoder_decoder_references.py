"""Records what transformers computes for encoder-decoders. Run it with a Python that has torch.

`write tests/fixtures/encoder_decoders` saves a tiny random model of each kind, with its scores, its
greedy tokens and its weights after one SGD step. `run FOLDER` reads `inputs`, `targets` and `steps`
as JSON from standard input, and prints the same results for any model.
"""

import argparse
import io
import json
import pathlib
import sys
from typing import Any

import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

LETTERS, SPACE = "abcdefghijklmnopqrstuvwxyz", "\N{LOWER ONE EIGHTH BLOCK}"
SENTINELS = [f"<extra_id_{n}>" for n in (1, 0)]
INPUTS = ["the quick brown fox jumps", "over", "a lazy dog"]
TARGETS = ["der schnelle fuchs", "z", "ein hund"]
# Texts that only some of the tokenizers can read.
MORE = {
    "t5": ("well<extra_id_0> a <extra_id_1>", "<extra_id_0> done"),
    "t5_added": ("a{b} <extra_id_0> <sep> c", "x <sep>y}"),
    "byt5": ("größer als 3", "{大}"),
    "pile_t5": ("a <extra_id_0>", "<extra_id_0> b"),
    "codet5": ("a <extra_id_0> c", "<extra_id_0> b"),
    "madlad": ("<2de> a dog", "hund"),
    "marian": (">>deu<< the dog", "der quick hund"),
}
STEPS = 8
TRAINING = [("red apple", "rot"), ("blue jays", "bla"), ("green fig", "gru"), ("white owl", "wei")]
RATE = 0.5

T5 = {"d_model": 8, "d_ff": 12, "d_kv": 4, "num_heads": 2, "num_layers": 2, "dropout_rate": 0.0}
T5 |= {"num_decoder_layers": 1, "decoder_start_token_id": 0}
UNTIED = {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BART = {"d_model": 8, "max_position_embeddings": 40, "encoder_layers": 2, "decoder_layers": 1}
BART |= {"encoder_ffn_dim": 12, "decoder_ffn_dim": 6, "dropout": 0.0}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
GEMMA = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2, "head_dim": 4}
GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 2}
GEMMA |= {"sliding_window": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "t5": ("t5", T5),
    "t5_added": ("t5", T5),
    "byt5": ("t5", {**UNTIED, "d_model": 6}),
    "umt5": ("umt5", {**UNTIED, "num_decoder_layers": 2}),
    "pile_t5": ("umt5", UNTIED),
    "codet5": ("t5", T5),
    "madlad": ("t5", UNTIED),
    "bart": ("bart", BART),
    "marian": ("marian", {**BART, "activation_function": "swish", "scale_embedding": True}),
    "t5gemma": ("t5gemma", {}),
}


def results(folder: str, inputs: list[str], targets: list[str], steps: int) -> dict[str, Any]:
    """Returns each target's log-likelihood, and each input's greedy output with its own."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Of the model's own ways to decode, only those that name tokens are kept.
    own = model.generation_config.to_dict()
    kept = {k: v for k, v in own.items() if k.endswith(("_token_id", "_words_ids"))}
    model.generation_config = transformers.GenerationConfig(**kept | {"forced_eos_token_id": None})

    found: dict[str, Any] = {"inputs": inputs, "targets": targets, "steps": steps}
    found |= {"scores": [], "lengths": [], "outputs": [], "output_scores": []}
    for text, target in zip(inputs, targets, strict=True):
        ids, labels = ids_of(tokenizer, text, target)
        output = model.generate(torch.tensor([ids]), max_new_tokens=steps)[0, 1:].tolist()
        found["scores"].append(log_probs(model, ids, labels).sum().item())
        found["lengths"].append(len(labels))
        found["outputs"].append(tokenizer.decode(output, skip_special_tokens=True))
        each = log_probs(model, ids, output)
        is_forced = model.generation_config.forced_bos_token_id is not None
        found["output_scores"].append(each[is_forced:].sum().item())  # A forced token is certain.
    return found


def ids_of(tokenizer: Any, text: str, target: str) -> tuple[list[int], list[int]]:
    """T5Gemma's tokenizer ends no text, so its users end their targets themselves."""
    encoded, end = tokenizer(text, text_target=target), tokenizer.eos_token_id
    return encoded.input_ids, encoded.labels + [end] * (encoded.labels[-1] != end)


def log_probs(model: Any, ids: list[int], labels: list[int]) -> Any:
    wanted = torch.tensor([labels])
    logits = model(
        input_ids=torch.tensor([ids]),
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(wanted),
    ).logits[0]
    return logits.log_softmax(-1)[range(len(labels)), labels]


def unigram(tokens: list[str], special: list[str], ends: bool = True) -> Any:
    """Returns a tokenizer of letters like MADLAD's, whose class in transformers assumes nothing."""
    pieces = [(text, -1.0) for text in (*special, *tokens, SPACE, *LETTERS)]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, special.index("<unk>")))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A </s>", special_tokens=[("</s>", special.index("</s>"))]
        )
    padding = "<pad>" if "<pad>" in special else "<s>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", unk_token="<unk>", pad_token=padding
    )


def marian(folder: pathlib.Path) -> Any:
    pieces = {"</s>", "<unk>"}
    for name, texts in (("source", INPUTS), ("target", TARGETS)):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*texts, *texts, " ".join(LETTERS)]),
            model_writer=model,
            vocab_size=36,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        loaded = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces |= set(map(loaded.id_to_piece, range(3, len(loaded))))
    tokens = [*sorted(pieces), ">>deu<<", "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({text: n for n, text in enumerate(tokens)}))
    return transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )


def make_tokenizer(kind: str, folder: pathlib.Path) -> Any:
    if kind in ("t5", "t5_added", "umt5"):
        pieces = ["<pad>", "</s>", "<unk>", SPACE, *LETTERS, *SENTINELS]
        tokenizer = transformers.T5Tokenizer([(text, -1.0) for text in pieces], extra_ids=2)
        tokenizer.add_tokens(["{", "}", "<sep>"] if kind == "t5_added" else [])
        return tokenizer
    if kind in ("codet5", "bart"):
        first = ["<pad>", "<s>"] if kind == "codet5" else ["<s>", "<pad>"]
        pieces = [*first, "</s>", "<unk>", "<mask>", *SENTINELS, "\u0120", *LETTERS]
        return transformers.RobertaTokenizer({text: n for n, text in enumerate(pieces)}, [])
    if kind == "pile_t5":
        tokenizer = unigram([], ["<unk>", "<s>", "</s>"])
        tokenizer.add_tokens(SENTINELS, special_tokens=True)
        return tokenizer
    if kind == "madlad":
        return unigram(["<2de>"], ["<unk>", "<s>", "</s>"])
    if kind == "t5gemma":
        return unigram([], ["<pad>", "</s>", "<s>", "<unk>"], ends=False)
    return marian(folder) if kind == "marian" else transformers.ByT5Tokenizer()


def save_as_codet5_is(folder: pathlib.Path) -> None:
    """Leaves a tokenizer as vocab.json and merges.txt, with its sentinels listed apart."""
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    sentinels = [{"__type": "AddedToken", "content": text, "lstrip": True} for text in SENTINELS]
    config = {"tokenizer_class": "RobertaTokenizer", "additional_special_tokens": sentinels}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make_model(kind: str, tokenizer: Any) -> Any:
    model_type, sizes = MODELS[kind]
    # Pile-T5 has rows that no token uses.
    ids = {"vocab_size": len(tokenizer) + 3 * (kind == "pile_t5")}
    ids |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    if kind == "marian":
        ids["decoder_start_token_id"] = tokenizer.pad_token_id
    if kind == "t5gemma":
        sizes = {"encoder": GEMMA | ids, "decoder": GEMMA | ids | {"num_key_value_heads": 1}}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **ids)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    if sizes.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def randomize(model: Any, tokenizer: Any, kind: str) -> None:
    for name, weight in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight") and kind != "t5gemma"
        if weight.requires_grad:
            weight.normal_(float(is_scale), 0.3 if "norm" in name or "bias" in name else 0.6)
        if name.endswith(".q.weight"):
            # T5 folds attention's scale into these. Without it, a step magnifies rounding errors.
            weight *= T5["d_kv"] ** -0.5
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0.0, 0.3)
    # Tokens that the two libraries would print differently are made unlikely.
    head = model.get_output_embeddings().weight
    plain = {n for text, n in tokenizer.get_vocab().items() if text.lstrip(SPACE) in list(LETTERS)}
    head[[n for n in range(len(head)) if n not in {*plain, tokenizer.eos_token_id}]] *= 0.1


def write(folder: pathlib.Path, kind: str) -> None:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = make_tokenizer(kind, folder)
    tokenizer.save_pretrained(folder)
    if kind == "codet5":
        save_as_codet5_is(folder)
    model = make_model(kind, tokenizer)
    with torch.no_grad():
        randomize(model, tokenizer, kind)
    first = 0 if kind == "bart" else None
    model.generation_config.update(forced_bos_token_id=first, forced_eos_token_id=None)
    if kind == "marian":
        # As in OPUS-MT, decoding may not write the padding, which here it would prefer.
        model.final_logits_bias[0, tokenizer.pad_token_id] = 6.0
        model.generation_config.update(bad_words_ids=[[tokenizer.pad_token_id]])
    model.save_pretrained(folder)

    more = [MORE[kind]] if kind in MORE else []
    inputs, targets = zip(*zip(INPUTS, TARGETS, strict=True), *more, strict=True)
    expected = results(str(folder), list(inputs), list(targets), STEPS)
    rows = [ids_of(tokenizer, *pair) for pair in TRAINING]
    # Two examples fit in a row of these lengths, and three do not.
    lengths = [2 * max(map(len, side)) for side in zip(*rows, strict=True)]
    expected.update(training=TRAINING, rate=RATE, training_lengths=lengths)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")

    (-torch.cat([log_probs(model, *row) for row in rows]).mean()).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    state, saved = model.state_dict(), safetensors.torch.load_file(folder / "model.safetensors")
    stepped = {name: state[name].clone() for name in saved}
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

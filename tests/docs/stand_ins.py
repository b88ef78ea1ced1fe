"""The files that the docs' examples read, and small models under the names of the large ones.

A path wins over a preset or a Hub name, so an example runs on these with none of its text changed.
"""

import csv
import itertools
import shutil

import chat_models
import seqio
import toy

from mtf_model import MtfModel, cli, register_task

THINGS = ("card", "transfer", "refund", "payment", "top-up", "account", "statement", "PIN")
INTENTS = {
    "not_arrived": ("Where is my {}?", "My {} has not come yet.", "I am still waiting for a {}."),
    "cancel": ("Please cancel my {}.", "How do I stop a {}?", "I no longer want the {}."),
    "fee": ("Is there a fee for a {}?", "What does a {} cost?", "Why was I charged for my {}?"),
}
ROWS = [
    (phrase.format(thing), intent)
    for thing, (intent, phrases) in itertools.product(THINGS, INTENTS.items())
    for phrase in phrases
]
# The heads stay as they are, so a mesh that would not divide the real model is still refused.
SMALL = "num_layers = 1\nd_model = 24\nd_ff = 64\nd_kv = 2\ndropout_rate = 0.0\n"
HUB = {
    "google-t5/t5-small": "t5.1.0.small",
    "google/flan-t5-small": "t5.1.1.small",
    "distilbert/distilgpt2": "gpt2.small",
}


def write_data(folder):
    for name, rows in (("train", ROWS[:54]), ("dev", ROWS[54:63]), ("test", ROWS[63:])):
        with open(folder / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *rows])
    for name, rows in (("train", ROWS[:69]), ("test", ROWS[69:])):
        for code, lines in zip(("en", "de"), zip(*rows, strict=True), strict=True):
            (folder / f"{name}.{code}").write_text("".join(f"{line}\n" for line in lines))
    texts = [text for text, _ in ROWS]
    for name in ("questions.txt", "prompts.txt"):
        (folder / name).write_text("".join(f"{text}\n" for text in texts[-2:]))
    for name in ("corpus.txt", "text.txt"):
        (folder / name).write_text("".join(f"{a} {b}\n" for a, b in itertools.pairwise(texts)))


def write_presets(folder):
    for preset in (toy.ROOT / "gin").glob("*.gin"):
        (folder / preset.name).write_text(f"include '{preset}'\n{SMALL}")


def write_models(folder, scratch):
    """Writes the Hub's stand-ins in `folder`, and a fine-tuned model in `scratch`/intents."""
    pieces = scratch / "spiece.model"
    flags = ["--data", folder / "train.csv", "--vocab_size", 340, "--output_file", pieces]
    assert cli.main(["vocabulary", "--extra_ids", "0", *map(str, flags)]) == 0
    # As with T5's own, the 100 extra ids are in the model and not in the file.
    like_t5s = seqio.SentencePieceVocabulary(str(pieces), 100)
    task = register_task("stand_in", train=folder / "train.csv")
    for name, preset in HUB.items():
        vocabulary = name if "gpt2" in name else like_t5s
        model = MtfModel(scratch / name, gin_file=folder / preset, vocabulary=vocabulary)
        model.train(task, 0)
        model.export(folder / name, format="huggingface")
    shutil.copytree(folder / "distilbert/distilgpt2", folder / "openai-community/gpt2")
    chat_models.write_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"batch_size": 32, "sequence_length": {"inputs": 64, "targets": 24}}
    MtfModel(scratch / "intents", **sizes).finetune(task, 0, folder / "google-t5/t5-small")

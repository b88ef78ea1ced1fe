"""Has t5 0.9.4 train a tiny model, and records what t5 decodes and scores with it.

Run it in the original's environment, which `scripts/benchmark` makes:

    .venv-original/bin/python scripts/original_references.py tests/fixtures/original

The model learns to reverse a list of words. Training stops while it still makes mistakes, so that
beam search and greedy decoding give different outputs.
"""

import argparse
import io
import os
import pathlib
import random
import shutil
import sys
import tempfile
import types
from collections.abc import Iterable

import gin
import sentencepiece
import seqio
import tensorflow.compat.v1 as tf
from mesh_tensorflow import transformer

# t5.models imports torch for a model that is not used here.
sys.modules["t5.models.hf_model"] = types.SimpleNamespace(HfPyTorchModel=None)
import t5.models  # noqa: E402

WORDS = ["red", "green", "blue", "small", "large", "fox", "owl", "crab", "runs", "sleeps", "sings"]
TRAINING_EXAMPLES, TEST_EXAMPLES, STEPS, LENGTH = 2000, 16, 400, 32
SIZES = ["d_model = 32", "d_ff = 64", "d_kv = 16", "num_heads = 2", "num_layers = 2"]


def make_pairs(count: int, seed: int) -> list[tuple[str, str]]:
    generator = random.Random(seed)
    lists = [generator.choices(WORDS, k=generator.randint(1, 6)) for _ in range(count)]
    return [(" ".join(words), " ".join(reversed(words))) for words in lists]


def write_lines(name: str, lines: Iterable[object]) -> None:
    pathlib.Path(name).write_text("".join(f"{line}\n" for line in lines))


def train_vocabulary(texts: list[str]) -> seqio.Vocabulary:
    """Writes a SentencePiece model with T5's special ids."""
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=pieces,
        vocab_size=40,
        hard_vocab_limit=False,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    pathlib.Path("spiece.model").write_bytes(pieces.getvalue())
    return seqio.SentencePieceVocabulary("spiece.model")


def train(pairs: list[tuple[str, str]], vocabulary: seqio.Vocabulary) -> t5.models.MtfModel:
    columns = {"inputs": [pair[0] for pair in pairs], "targets": [pair[1] for pair in pairs]}
    seqio.TaskRegistry.add(
        "reverse",
        source=seqio.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(columns), ["train"]
        ),
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
        output_features={name: seqio.Feature(vocabulary) for name in columns},
    )
    gin.add_config_file_search_path(str(pathlib.Path(t5.models.__file__).with_name("gin")))
    gin.parse_config_file(str(pathlib.Path(transformer.__file__).with_name("gin") / "defaults.gin"))
    gin.parse_config_files_and_bindings(["models/t5.1.0.small.gin"], SIZES, finalize_config=False)
    model = t5.models.MtfModel(
        "model",
        None,
        batch_size=16,
        sequence_length=LENGTH,
        learning_rate_schedule=0.03,
        # With the texts, its `score` fails on any directory.
        extra_gin_bindings=["save_scores.save_example_text = False"],
    )
    model.train("reverse", STEPS)
    return model


def record(folder: pathlib.Path) -> None:
    """Works in the current directory, so that no file names a path of this machine."""
    pairs = make_pairs(TRAINING_EXAMPLES, seed=0)
    vocabulary = train_vocabulary([inputs for inputs, _ in pairs])
    model = train(pairs, vocabulary)
    (folder / "model").mkdir(parents=True)
    for pattern in ("operative_config.gin", f"model.ckpt-{STEPS}.[di]*"):
        for path in pathlib.Path("model").glob(pattern):
            shutil.copy(path, folder / path)
    write_lines(str(folder / "model/checkpoint"), [f'model_checkpoint_path: "model.ckpt-{STEPS}"'])

    inputs, targets = map(list, zip(*make_pairs(TEST_EXAMPLES, seed=1), strict=True))
    write_lines("inputs.txt", inputs)
    write_lines("targets.txt", targets)
    for name, beam_size in (("greedy.txt", 1), ("beam4.txt", 4)):
        model.predict("inputs.txt", name, beam_size=beam_size, temperature=0, vocabulary=vocabulary)
        shutil.copy(f"{name}-{STEPS}", folder / name)
    write_lines("scores.txt", model.score(inputs, targets, vocabulary=vocabulary))
    for name in ("spiece.model", "inputs.txt", "targets.txt", "scores.txt"):
        shutil.copy(name, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="a new folder for the results")
    results = parser.parse_args().folder.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        record(results)

"""The part of the benchmark that counts what scoring multiplies, against what its tokens need."""

import collections
import pathlib
from unittest import mock

import workloads
from entrants import Entrants

_MAX_WORK = 1.3


def scoring(entrants: Entrants, data: pathlib.Path) -> None:
    """Scores Banking77's test set and NTREX with the default batch size and lengths."""
    from mtf_model.data.files.examples import read_examples
    from mtf_model.data.files.read_options import ReadOptions

    intents = list(read_examples(data / "banking77/test.csv", ReadOptions()))
    english, german = (
        (data / f"ntrex/newstest2019.{code}.txt").read_text(encoding="utf-8").splitlines()
        for code in ("en", "de")
    )
    sets = {
        "Banking77": ([each.inputs for each in intents], [each.targets[0] for each in intents]),
        "NTREX": ([f"{workloads.TRANSLATION_PREFIX}{line}" for line in english], german),
    }
    ratios = []
    for name, (inputs, targets) in sets.items():
        run, needed = _flops(entrants.model, inputs, targets)
        ratios.append(run / needed)
        figures = f"{run / 1e12:.2f} | {needed / 1e12:.2f} | {ratios[-1]:.2f} times the work"
        print(f"| TFLOP to score {name}: each example at its own lengths | {figures} |", flush=True)
    if max(ratios) > _MAX_WORK:
        raise SystemExit(f"Scoring does more than {_MAX_WORK} times the work of its tokens.")


def _flops(model_dir: pathlib.Path, inputs: list[str], targets: list[str]) -> tuple[int, int]:
    """Returns the FLOPs of the batches that `score` runs, and of each example with no padding."""
    import sentencepiece

    from mtf_model import MtfModel
    from mtf_model.loader.loaded_model import Job, LoadedModel

    rows_of: collections.Counter[tuple[int, int]] = collections.Counter()
    run_all = LoadedModel.run_all

    def counted(job: Job) -> Job:
        (rows, of_inputs), (_, of_targets) = job.batch["inputs"].shape, job.batch["targets"].shape
        rows_of[of_inputs, of_targets] += rows
        return job

    with mock.patch.object(
        LoadedModel, "run_all", lambda self, jobs: run_all(self, map(counted, jobs))
    ):
        MtfModel(model_dir).score(inputs, targets)
    encode = sentencepiece.SentencePieceProcessor(str(model_dir / "spiece.model")).encode
    pairs = zip(encode(inputs), encode(targets), strict=True)
    return (
        sum(rows * _flops_of_a_row(*lengths) for lengths, rows in rows_of.items()),
        sum(_flops_of_a_row(len(left) + 1, len(right) + 1) for left, right in pairs),
    )


def _flops_of_a_row(inputs: int, targets: int) -> int:
    """Counts the multiplications and additions in T5-Small's matrix products."""
    layers, width, hidden, vocabulary = 6, 512, 2048, 32128

    def attention(queries: int, keys: int) -> int:
        return 2 * (queries + keys) * width * width + 2 * queries * keys * width

    attentions = (
        attention(inputs, inputs) + attention(targets, targets) + attention(targets, inputs)
    )
    feed_forward = 2 * (inputs + targets) * width * hidden
    return 2 * (layers * (attentions + feed_forward) + targets * width * vocabulary)

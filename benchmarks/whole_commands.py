"""The parts of the benchmark that time a whole command on real data, and check its quality."""

import json
import pathlib
import subprocess
import time

import sacrebleu
import workloads
from contenders import show
from entrants import NAME, Command, Entrants, mtf_model

_LEAST_EXACT_MATCH, _MAX_BLEU_LOST = 80.0, 0.5


def finetune(entrants: Entrants, data: pathlib.Path) -> None:
    """Trains on Banking77 with the same settings. Both results are evaluated by us, untimed."""
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    ours, saved, theirs = (entrants.folder / name for name in ("tuned", "saved", "imported"))
    precision = "bfloat16" if workloads.has_bfloat16() else "float32"
    schedule = (
        "utils.run.learning_rate_schedule = @warmup_cosine",
        f"warmup_cosine.peak_rate = {workloads.FINETUNING_RATE}",
        "warmup_cosine.final_fraction = 0",
        "warmup_cosine.warmup_steps = 1",
    )
    flags = {
        "model_dir": ours,
        "pretrained": NAME,
        "data": train,
        "batch_size": workloads.FINETUNING_ROWS,
        "sequence_length": workloads.FINETUNING_LENGTHS,
        "steps": workloads.FINETUNING_STEPS,
        "precision": precision,
    }
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    our_seconds = timed(mtf_model("train", *arguments, *(f"--gin_param={b}" for b in schedule)))
    their_seconds = timed(entrants.transformers("finetune", precision, train, saved))
    show(f"Fine-tuning on Banking77, {precision}: transformers", [our_seconds], [their_seconds])

    (saved / "spiece.model").write_bytes((entrants.model / "spiece.model").read_bytes())
    output_of(mtf_model("import", saved, "--model_dir", theirs))
    lengths = ("--sequence_length", "inputs=128,targets=32", "--batch_size", 32)
    evaluations = (
        mtf_model("eval", "--model_dir", model, "--data", test, "--json", *lengths)
        for model in (ours, theirs)
    )
    accuracies = [json.loads(output_of(command))["accuracy"] for command in evaluations]
    _show_quality("Exact match after it", *accuracies)
    if min(accuracies) < _LEAST_EXACT_MATCH:
        raise SystemExit(f"A model is below {_LEAST_EXACT_MATCH}% exact match.")


def translate(entrants: Entrants, data: pathlib.Path) -> None:
    """Translates NTREX in int8 with beam search. Our second run finds its programs cached."""
    task = Translation(entrants, data)
    search = ("--beam_size", workloads.BEAMS, "--alpha", workloads.ALPHA, "--early_stopping")
    ours = task.ours("--quantize", "int8", *search)
    first = timed(ours)
    theirs = timed(task.theirs("int8", workloads.BEAMS))
    their_bleu = task.bleu()
    show("Translating NTREX with beam 4, int8: CTranslate2", [first], [theirs])
    show("The same, the second time", [timed(ours)], [theirs])
    _check_bleu("BLEU of those translations", task.bleu(), their_bleu)


def greedy(entrants: Entrants, data: pathlib.Path) -> None:
    """Translates NTREX greedily in each precision. Only our second run is timed."""
    task, scores = Translation(entrants, data), []
    for precision, flag in (("int8", "--quantize"), ("float32", "--precision")):
        output_of(task.ours(flag, precision))
        theirs, their_bleu = timed(task.theirs(precision, 1)), task.bleu()
        ours = timed(task.ours(flag, precision))
        show(f"Translating NTREX greedily, {precision}: CTranslate2", [ours], [theirs])
        scores.append(task.bleu())
        _check_bleu("BLEU of those translations", scores[-1], their_bleu)
    _check_bleu("Greedy BLEU on NTREX, int8: our float32", *scores)


class Translation:
    def __init__(self, entrants: Entrants, data: pathlib.Path) -> None:
        english, self._german = (
            _lines(data / f"ntrex/newstest2019.{code}.txt") for code in ("en", "de")
        )
        self._entrants, self._model = entrants, entrants.model
        self.source, self.output = entrants.folder / "source.txt", entrants.folder / "output.txt"
        prompts = "".join(f"{workloads.TRANSLATION_PREFIX}{line}\n" for line in english)
        self.source.write_text(prompts, encoding="utf-8")

    def ours(self, *options: object) -> Command:
        files = ("--input_file", self.source, "--output_file", self.output)
        length = ("--sequence_length", workloads.TRANSLATION_LIMIT)
        return mtf_model("predict", "--model_dir", self._model, *files, *length, *options)

    def theirs(self, precision: str, beams: int) -> Command:
        return self._entrants.ctranslate2(
            "translate", precision, str(beams), self.source, self.output
        )

    def bleu(self) -> float:
        return sacrebleu.corpus_bleu(_lines(self.output), [self._german]).score


def _lines(path: pathlib.Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def output_of(command: Command) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(
            f"{command} ended with status {result.returncode}:\n{result.stderr[-4000:]}"
        )
    return result.stdout


def timed(command: Command) -> float:
    start = time.perf_counter()
    output_of(command)
    return time.perf_counter() - start


def _show_quality(work: str, ours: float, theirs: float) -> None:
    print(f"| {work} | {ours:.2f} | {theirs:.2f} | |", flush=True)


def _check_bleu(work: str, ours: float, theirs: float) -> None:
    _show_quality(work, ours, theirs)
    if ours < theirs - _MAX_BLEU_LOST:
        raise SystemExit(f"More than {_MAX_BLEU_LOST} BLEU was lost.")

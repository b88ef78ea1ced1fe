"""Checks that lm-evaluation-harness gives the figures of its `hf` model for ours.

Usage: .venv/bin/python scripts/checks/check_harness.py ../shared/data [distilgpt2] [t5-small]

It runs a multiple-choice, a perplexity and a generation task from local files, through
`mtf-model harness` and, for the language model, through `local-completions` and our server. Every
request's result is compared. `scripts/benchmark` makes the environment that has transformers.
"""

import json
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "benchmarks"))

from entrants import harness, mtf_model
from harness import results_in, with_tasks, write_multiple_choice, write_task
from whole_commands import output_of

from mtf_model import MtfModel

MODELS = {"distilgpt2": "distilbert/distilgpt2", "t5-small": "google-t5/t5-small"}
# Short enough that each text of the perplexity task takes several windows.
MAX_LENGTH = 128
# Absolute for a choice, and relative for a long text. The two sides sum in different orders.
OF_A_CHOICE, OF_A_TEXT = 1e-3, 1e-5


def write_tasks(folder: pathlib.Path, data: pathlib.Path, translates: bool) -> list[pathlib.Path]:
    english, german = (
        (data / f"ntrex/newstest2019.{code}.txt").read_text(encoding="utf-8").splitlines()
        for code in ("en", "de")
    )
    texts = [{"text": " ".join(english[n : n + 10])} for n in range(0, 40, 10)]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    short = [(en, de) for en, de in zip(english, german, strict=True) if 50 < len(en) < 90][:16]
    if translates:
        pairs = [(f"translate English to German: {en}", de) for en, de in short]
    else:
        pairs = [(" ".join(en.split()[:5]), " ".join(en.split()[5:])) for en, _ in short]
    generation = {
        **{"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "answer"},
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 48 if translates else 16},
        "metric_list": [{"metric": "chrf"}],
    }
    return [
        write_multiple_choice(folder, data, 40),
        write_task(folder, "perplexity", texts, rolling),
        write_task(folder, "generation", ({"text": a, "answer": b} for a, b in pairs), generation),
    ]


def responses_in(folder: pathlib.Path, task: str) -> list[Any]:
    lines = next(folder.glob(f"*/samples_{task}_*.jsonl")).read_text().splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def faults(name: str, ours: pathlib.Path, theirs: pathlib.Path) -> Iterator[str]:
    figures = [results_in(each) for each in (ours, theirs)]
    for task, metric in (
        ("choices", "acc"),
        ("perplexity", "bits_per_byte"),
        ("generation", "chrf"),
    ):
        values = " beside ".join(f"{each[task][f'{metric},none']:.6f}" for each in figures)
        found, expected = responses_in(ours, task), responses_in(theirs, task)
        if task == "generation":
            wrong = sum(a != b for a, b in zip(found, expected, strict=True))
        elif task == "perplexity":
            wrong = np.sum(~np.isclose(np.float64(found), np.float64(expected), OF_A_TEXT))
        else:
            scores = (np.float64([score for score, _ in each]) for each in (found, expected))
            is_greedy = [a[1] == b[1] for a, b in zip(found, expected, strict=True)]
            wrong = np.sum(~(np.isclose(*scores, 0, OF_A_CHOICE) & is_greedy))
        print(f"{name}, {task}: {metric} {values}; {wrong} of {len(found)} differ", flush=True)
        if wrong:
            yield f"{name} differs on {task}."


def check(model: str, data: pathlib.Path, folder: pathlib.Path) -> Iterator[str]:
    is_lm = "gpt2" in model
    tasks = write_tasks(folder, data, translates=not is_lm)

    def run(name: str, program: list[Any], model_args: str) -> pathlib.Path:
        output_of([*with_tasks(program, model_args, tasks, folder / name), "--log_samples"])
        return folder / name

    own = f"pretrained={model},max_length={MAX_LENGTH}"
    theirs = run("hf", harness("--model", "hf", "--device", "cpu", "--batch_size", 8), own)
    yield from faults(f"{model} through mtf", run("mtf", mtf_model("harness"), own), theirs)
    if not is_lm:  # The harness's client asks for the log-probabilities of its prompts.
        return
    opened = MtfModel.from_pretrained(model, layers={"attend_to_start": False})
    with opened.serve(port=0, background=True) as server:
        # The client's windows are two tokens shorter than its max_length.
        remote = (
            f"model={model},base_url=http://127.0.0.1:{server.port}/v1/completions,"
            f"tokenizer_backend=huggingface,max_length={MAX_LENGTH + 2}"
        )
        ours = run("server", harness("--model", "local-completions", "--batch_size", 16), remote)
    yield from faults(f"{model} through local-completions", ours, theirs)


def main(data: str, *names: str) -> None:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    found = []
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            found += check(MODELS[name], pathlib.Path(data).resolve(), pathlib.Path(folder))
    if found:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Checks that bart-large-cnn summarizes as in transformers, with no setting on either side.

Usage: .venv-torch/bin/python scripts/checks/check_summaries.py NEWS_FILE

NEWS_FILE is NTREX's English text, which has a sentence on each line and begins each article with
its headline. The first five articles of 600 to 1,000 tokens go to `mtf-model predict`.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import transformers

MODEL = "facebook/bart-large-cnn"
ARTICLES, SHORTEST, LONGEST = 5, 600, 1000
_COMMAND = [pathlib.Path(__file__).parents[2] / ".venv/bin/python", "-m", "mtf_model", "predict"]


def articles_in(path: pathlib.Path, tokenizer: Any) -> list[str]:
    articles: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if not articles or line.strip()[-1:].isalnum():  # A headline has no full stop.
            articles.append(line.strip())
        else:
            articles[-1] += f" {line.strip()}"
    return [a for a in articles if SHORTEST <= len(tokenizer(a).input_ids) <= LONGEST][:ARTICLES]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("news_file", type=pathlib.Path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    articles = articles_in(parser.parse_args().news_file, tokenizer)
    if len(articles) < ARTICLES:
        parser.error(f"The file has only {len(articles)} articles of the right length.")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file:
        print(*articles, sep="\n", file=file, flush=True)
        command = [*_COMMAND, "--pretrained", MODEL, "--input_file", file.name]
        summaries = subprocess.check_output(command, encoding="utf-8").splitlines()

    model, equal = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL), 0
    for article, ours in zip(articles, summaries, strict=True):
        inputs = tokenizer(article, return_tensors="pt")
        theirs = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)
        equal += ours == theirs
        print(f"{inputs.input_ids.shape[1]} tokens: {ours}")
        if ours != theirs:
            print(f"  but transformers: {theirs}")
    print(f"{equal} of {ARTICLES} summaries equal transformers'.")
    return int(equal < ARTICLES)


if __name__ == "__main__":
    sys.exit(main())

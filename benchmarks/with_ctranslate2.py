"""CTranslate2 as a contender, in an environment of its own."""

import json
import pathlib
import sys
from typing import Any

import ctranslate2
import numpy as np
import sentencepiece
import workloads


class Translator:
    def __init__(self, folder: str, precision: str, workers: int = 1) -> None:
        threads = {"inter_threads": workers, "intra_threads": workloads.cores() // workers}
        self.model = ctranslate2.Translator(folder, "auto", compute_type=precision, **threads)
        self.pieces = sentencepiece.SentencePieceProcessor(f"{folder}/spiece.model")

    def translate(self, texts: list[str], **options: float) -> list[str]:
        sources = [[*self.pieces.encode(text, out_type=str), "</s>"] for text in texts]
        results = self.model.translate_batch(sources, **options)
        return [self.pieces.decode(result.hypotheses[0]) for result in results]


def decode(folder: str, precision: str) -> None:
    model, steps = Translator(folder, precision).model, workloads.DECODE_LENGTHS["targets"]
    tokens = json.loads(pathlib.Path(folder, "shared_vocabulary.json").read_text())
    # The converter names the padding rows after real tokens, so a name's first number counts.
    ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
    sources = [[tokens[number] for number in row] for row in workloads.decode_batch()]

    def work() -> list[list[int]]:
        results = model.translate_batch(
            sources, beam_size=1, min_decoding_length=steps, max_decoding_length=steps
        )
        return [[ids[token] for token in result.hypotheses[0]] for result in results]

    workloads.Turns().repeat(work)


def short(folder: str, precision: str) -> None:
    translator = Translator(folder, precision)
    workloads.Turns().repeat(lambda: translator.translate([workloads.SHORT_TEXT], beam_size=1)[0])


def translate(folder: str, precision: str, beams: str, source: str, output: str) -> None:
    """Gives each core batches of its own, which is far quicker than sharing each among them."""
    workers = 1 if ctranslate2.get_cuda_device_count() else workloads.cores()
    lines = Translator(folder, precision, workers).translate(
        pathlib.Path(source).read_text(encoding="utf-8").splitlines(),
        beam_size=int(beams),
        length_penalty=workloads.ALPHA,
        max_batch_size=32,
        max_decoding_length=workloads.TRANSLATION_LIMIT,
    )
    pathlib.Path(output).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def mbr(folder: str, precision: str, source: str, output: str) -> None:
    """Samples each line's candidates in one search, and chooses among them with fastchrf."""
    import fastchrf

    workers = 1 if ctranslate2.get_cuda_device_count() else workloads.cores()
    translator = Translator(folder, precision, workers)
    pieces, texts = translator.pieces, pathlib.Path(source).read_text(encoding="utf-8").splitlines()
    results = translator.model.translate_batch(
        [[*pieces.encode(text, out_type=str), "</s>"] for text in texts],
        beam_size=1,
        num_hypotheses=workloads.MBR_SAMPLES,
        sampling_topk=workloads.MBR_TOP_K,
        max_batch_size=workloads.MBR_BATCH,
        max_decoding_length=workloads.TRANSLATION_LIMIT,
    )
    samples = [pieces.decode(result.hypotheses) for result in results]
    # A sample's agreement with itself is the same for all, and so changes no choice.
    best = np.sum(fastchrf.pairwise_chrf(samples, samples), -1).argmax(-1)
    lines = (f"{own[place]}\n" for own, place in zip(samples, best, strict=True))
    pathlib.Path(output).write_text("".join(lines), encoding="utf-8")


def evaluate(folder: str, precision: str, file: str) -> None:
    """Translates and scores some pairs. It computes no BLEU, which would take a moment more."""
    translator = Translator(folder, precision, workloads.cores())
    rows = list(map(json.loads, pathlib.Path(file).read_text().splitlines()))
    inputs, targets = ([row[side] for row in rows] for side in ("inputs", "targets"))
    limit = workloads.TRANSLATION_LIMIT
    translator.translate(inputs, beam_size=1, max_batch_size=32, max_decoding_length=limit)
    inputs, targets = (translator.pieces.encode(each, out_type=str) for each in (inputs, targets))
    translator.model.score_batch([[*each, "</s>"] for each in inputs], targets, max_batch_size=32)


def call(folder: str, precision: str, file: str) -> None:
    """Gives each core batches of its own, as `translate` does."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    is_a_decoder = not pathlib.Path(folder, "shared_vocabulary.json").exists()
    kind = ctranslate2.Generator if is_a_decoder else ctranslate2.Translator
    workers = workloads.cores()
    model = kind(folder, compute_type=precision, inter_threads=workers, intra_threads=1)

    def run(method: str, arguments: list[list[str]], keywords: dict[str, Any]) -> list[Any]:
        sides = [[each.tokens for each in tokenizer.encode_batch(texts)] for texts in arguments]
        keywords = {**keywords, "max_batch_size": min(32, len(sides[0]) // workers)}
        if method == "score":  # It adds the target's end token itself.
            found = model.score_batch(sides[0], [each[:-1] for each in sides[1]], **keywords)
            return [sum(each.log_probs) for each in found]
        if is_a_decoder:
            found = model.generate_batch(*sides, include_prompt_in_result=False, **keywords)
            outputs = [each.sequences[0] for each in found]
        else:
            outputs = [each.hypotheses[0] for each in model.translate_batch(*sides, **keywords)]
        return tokenizer.decode_batch([[*map(tokenizer.token_to_id, each)] for each in outputs])

    workloads.repeat_call(file, run)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (decode, short, translate, mbr, evaluate, call)}
    jobs[sys.argv[1]](*sys.argv[2:])

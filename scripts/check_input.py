#!/usr/bin/env python
"""Measures the processor time that each of four hosts spends on training batches, against one's.

The hosts are processes that have joined as in a run, with a quarter of the rows each and no model.
The text is NTREX, repeated, and the vocabulary is t5-small's.
"""

import argparse
import contextlib
import itertools
import json
import os
import pathlib
import sys
import tempfile
import time
from typing import Any

import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

from processes import Process, reserved_address

HOSTS, ROWS, MOST = 4, 128, 0.35
FILES, PAIRS_IN_A_FILE = 8, 20_000
# The batches that are timed, after the first.
BATCHES = {"A file of pairs": 1500, "A seqio task of pairs": 200, "Span corruption": 100}


def write_data(ntrex: pathlib.Path, folder: pathlib.Path) -> None:
    sides = [(ntrex / f"newstest2019.{code}.txt").read_text().splitlines() for code in ("en", "de")]
    pairs = itertools.cycle(zip(*sides, strict=True))
    for file in range(FILES):
        lines = [f"{a}\t{b}\n" for a, b in itertools.islice(pairs, PAIRS_IN_A_FILE)]
        (folder / f"pairs-{file}.tsv").write_text("".join(lines))
    (folder / "text.txt").write_text("\n".join(sides[0] * 80))


def tasks(folder: str, vocabulary: Any) -> list[Any]:
    import seqio
    import tensorflow as tf

    from mtf_model import register_task
    from mtf_model.vocabulary.plain import for_seqio

    @seqio.map_over_dataset
    def pair(line: Any) -> dict[str, Any]:
        sides = tf.strings.split(line, "\t")
        return {"inputs": sides[0], "targets": sides[1]}

    features = dict.fromkeys(("inputs", "targets"), seqio.Feature(for_seqio(vocabulary)))
    source = seqio.TextLineDataSource({"train": f"{folder}/pairs-*.tsv"})
    steps = [pair, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos]
    return [
        register_task("file", train=f"{folder}/pairs-0.tsv", header=False),
        seqio.Task("pairs", source, features, steps),
        register_task("text", train=f"{folder}/text.txt", objective="span_corruption"),
    ]


def be_a_host(folder: str, address: str, count: int, index: int) -> None:
    # With a core each, a host has as many threads whether it is alone or one of four.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[index % len(cores)]])
    from mtf_model.checkpoint.pretrained import open_pretrained
    from mtf_model.config.bindings import Bindings
    from mtf_model.data.shaping import Shaper
    from mtf_model.data.sources import open_source
    from mtf_model.data.stream import Position, Stream
    from mtf_model.data.tasks import TaskReader
    from mtf_model.plan.batch import Lengths
    from mtf_model.plan.settings import check_settings
    from mtf_model.runtime import hosts
    from mtf_model.runtime.host_crew import new_crew
    from mtf_model.system.hub import T5_SMALL
    from mtf_model.vocabulary.tokenizing import Tokenizer

    if count > 1:
        hosts.join(check_settings({"coordinator": address, "hosts": count, "host_index": index}))
    vocabularies, lengths = open_pretrained(T5_SMALL).vocabularies, Lengths(128, 128)
    assert vocabularies
    reader = TaskReader(Bindings(), lengths, "bitransformer", Tokenizer(vocabularies))
    own_rows = np.arange(ROWS) * count // ROWS == index if count > 1 else None
    places = np.arange(ROWS * lengths.targets)
    figures = {}
    for (name, number), task in zip(
        BATCHES.items(), tasks(folder, vocabularies.targets), strict=True
    ):
        with contextlib.closing(new_crew()) as crew:
            opened = time.process_time()
            source = open_source(task, "train", reader, 0, True)
            stream = Stream(source, Shaper("bitransformer", lengths), (ROWS,), True, crew, own_rows)
            batches = stream.batches(Position())
            next(batches)
            began, tokens, digest = time.process_time(), 0, 0
            for batch in itertools.islice(batches, number):
                tokens += batch.tokens
                digest += int(batch.features["targets"].ravel() @ places)
            seconds = time.process_time() - began
            hosts.wait_for_all()
        figures[name] = {"start": began - opened, "work": seconds, "tokens": tokens, "sum": digest}
    pathlib.Path(folder, f"{count}-{index}.json").write_text(json.dumps(figures))


def figures_of(count: int, folder: str) -> list[Any]:
    with reserved_address() as address, contextlib.ExitStack() as stack:
        command = (sys.executable, __file__, "--host", folder, address, count)
        for host in [stack.enter_context(Process(*command, index)) for index in range(count)]:
            status, output = host.finish()
            if status:
                sys.exit(output)
    return [json.loads(pathlib.Path(folder, f"{count}-{n}.json").read_text()) for n in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ntrex", type=pathlib.Path, default="../shared/data/ntrex")
    parser.add_argument("--host", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.host:
        folder, address, count, index = arguments.host
        return be_a_host(folder, address, int(count), int(index))
    os.environ["MTF_MODEL_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as folder:
        write_data(arguments.ntrex, pathlib.Path(folder))
        (one,), several = figures_of(1, folder), figures_of(HOSTS, folder)
    print("| Data | One host's tokens a second | Each of four hosts' share | To the first batch |")
    print("|---|---|---|---|")
    misses = []
    for name, alone in one.items():
        shares = [host[name]["work"] / alone["work"] for host in several]
        start = max(host[name]["start"] for host in several)
        print(
            f"| {name} | {alone['tokens'] / alone['work']:,.0f} | "
            f"{', '.join(f'{share:.2f}' for share in shares)} | "
            f"{alone['start']:.1f} s alone, {start:.1f} s as one of four |"
        )
        if sum(host[name]["sum"] for host in several) != alone["sum"]:
            misses.append(f"{name} gives other batches on {HOSTS} hosts.")
        if max(shares) > MOST:
            misses.append(f"{name} costs a host more than {MOST} of the work.")
    sys.exit(" ".join(misses) or 0)


if __name__ == "__main__":
    main()

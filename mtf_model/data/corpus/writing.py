"""Tokenizes a corpus ahead of time, in parts that any process or machine can write."""

import concurrent.futures
import functools
import json
import math
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from mtf_model.compat.process import cores
from mtf_model.data.corpus import manifest, megatron
from mtf_model.data.corpus.blocks import Ids, Part
from mtf_model.data.corpus.corpus import Corpus
from mtf_model.data.corpus.shards import Shard
from mtf_model.data.corpus.tokens import Encoder, groups_of
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.errors import UsageError
from mtf_model.io import json_files, storage
from mtf_model.io.messages import counted, log
from mtf_model.io.progress import Progress
from mtf_model.tokenizers.token_ids import their_ids
from mtf_model.tokenizers.vocabularies import open_vocabulary

# A small corpus is cut into enough parts for the cores, and a large one into files of a fair size.
_PARTS_WANTED, _LEAST_BYTES, _MOST_BYTES = 64, 2**23, 2**28


def tokenize_corpus(
    data: Any, options: ReadOptions, vocabulary: str, folder: str, share: tuple[int, int]
) -> None:
    """Writes the parts that the folder lacks. `share` is (3, 8) for the third of eight machines."""
    corpus, folder = Corpus(data, options), storage.as_path(folder)
    if isinstance(corpus.first, Ids) or any(shard.size is None for shard in corpus.shards):
        raise UsageError(f"{corpus.name} is not files of text. Give those.")
    size = min(_MOST_BYTES, max(_LEAST_BYTES, corpus.size // _PARTS_WANTED))
    parts = [(shard, part) for shard in corpus.shards for part in _parts_of(shard, size, corpus)]
    made = {
        "data_digest": corpus.digest,
        "parts": len(parts),
        "vocabulary_digest": manifest.digest_of(_opened(vocabulary)),
    }
    names = _claim(folder, made, vocabulary)
    own = range(share[0] - 1, len(parts), share[1])
    jobs = [
        (*parts[number], vocabulary, os.path.join(folder, f"{number:06}.bin"))
        for number in own
        if f"{number:06}.idx" not in names
    ]
    tokens = 0
    with Progress("Tokenizing", len(own), "part", len(own) - len(jobs)) as progress:
        for done, count in enumerate(_written(jobs), len(own) - len(jobs) + 1):
            tokens += count
            progress.update(done)
    earlier = f" {len(own) - len(jobs):,} were there already." if len(jobs) < len(own) else ""
    log.info(
        f"Wrote {counted(tokens, 'token')} to {folder}, in {len(jobs):,} of its "
        f"{counted(len(parts), 'part')}.{earlier}"
    )


def _parts_of(shard: Shard, size: int, corpus: Corpus) -> list[Part]:
    count = math.ceil((shard.size or 0) / size)
    if count > 1 and not shard.is_seekable:
        count = min(count, math.ceil(corpus.most_lanes / len(corpus.shards)))
    # An empty shard keeps its number, so that a damaged one can be emptied.
    return [Part(number / count, (number + 1) / count) for number in range(count)] or [Part()]


def _claim(folder: str, made: dict[str, Any], vocabulary: str) -> set[str]:
    """Returns the names in the folder, which must be new or else be of this same work."""
    names, path = set(storage.names_in(folder)), os.path.join(folder, manifest.NAME)
    if manifest.NAME in names:
        if not made.items() <= json_files.read_object(path).items():
            raise UsageError(
                f"{folder} has the tokens of other text, or of another vocabulary. Choose a "
                "new folder."
            )
    elif any(not name.startswith(manifest.NAME) for name in names):
        raise UsageError(f"{folder} has other files in it. Choose a new folder.")
    else:
        try:
            storage.write(path, json.dumps({**made, "vocabulary": vocabulary}, indent=2))
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error}. Choose another.") from None
    return names


def _written(jobs: list[tuple[Shard, Part, str, str]]) -> Iterator[int]:
    """Writes the parts on all cores. Processes do it, since parsing text holds the GIL."""
    if len(jobs) < 2 or sum(job[0].size or 0 for job in jobs) < _LEAST_BYTES:
        yield from (_write(*job) for job in jobs)
        return
    context = multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(min(cores(), len(jobs)), context)
    try:
        # A shard that has been read holds its reader, which cannot be sent.
        fresh = ((Shard(s.data, s.size, s.options), *rest) for s, *rest in jobs)
        running = [pool.submit(_write, *job) for job in fresh]  # type: ignore[arg-type]
        yield from (each.result() for each in concurrent.futures.as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _opened(vocabulary: str) -> Any:
    return open_vocabulary(vocabulary).targets


def _write(shard: Shard, part: Part, name: str, path: str) -> int:
    """Writes one part, and returns its number of tokens. Its index comes last, and commits it."""
    vocabulary, tokens = _opened(name), 0
    encode = Encoder(vocabulary, ends_documents=True)

    def documents() -> Iterator[Ids]:
        nonlocal tokens
        for block in shard.blocks(part):
            for places in groups_of(block, np.arange(len(block.sizes))):
                ids, lengths = encode(block.read(places), shard)
                tokens += len(ids)
                yield Ids(their_ids(vocabulary, ids), lengths)

    try:
        with open(path, "wb") if storage.is_local(path) else tempfile.NamedTemporaryFile() as file:
            index = megatron.write(file, documents(), vocabulary.vocab_size)
            file.flush()
            if storage.is_local(path):
                storage.flush_to_disk(path)
            else:
                storage.upload(file.name, path)
        storage.write(megatron.index_of(path), index)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error}. The same command goes on.") from None
    return tokens

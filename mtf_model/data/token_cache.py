"""Finds a file task's tokens from earlier in the process or from an earlier run, or makes them."""

import hashlib
import importlib.metadata
import json
import os
import weakref
from typing import Any, cast

from mtf_model.data.file_task import FileTask
from mtf_model.data.files.examples import list_files, paths_in
from mtf_model.data.files.store import ContentDigest
from mtf_model.data.token_store import TokenStore, open_tokens
from mtf_model.data.tokenization import blocks_of, tokenize
from mtf_model.system import cache, storage
from mtf_model.system.notices import log
from mtf_model.system.progress import waiting
from mtf_model.vocabulary.batched import fingerprint
from mtf_model.vocabulary.vocabularies import Vocabularies

_KEPT = cache.FileCache("tokens", most_bytes=16 * 2**30, most_files=200)
# A new release of one of these may read a file in another way.
_READERS = ("chardet", "clevercsv", "ijson", "openpyxl", "pyarrow")
_LINE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson")
_BLOCK_BYTES = 2**20

# By task and split: the last store, with the key and the vocabularies that it was made for.
_in_use: weakref.WeakKeyDictionary[FileTask, dict[str, tuple[str, Vocabularies, TokenStore]]]
_in_use = weakref.WeakKeyDictionary()


def tokens_of(task: FileTask, split: str, vocabularies: Vocabularies) -> TokenStore:
    """Returns a split's tokens, as its data is now, and says how that was read."""
    prints = [fingerprint(getattr(vocabularies, side)) for side in task.sides]
    with waiting(f"Looking for saved tokens of {task.describe(split)}"):
        key = _key(task, split, prints)
        used_key, used_for, store = _in_use.setdefault(task, {}).get(split, (None, None, None))
        if used_key != key or (not all(prints) and used_for != vocabularies):
            file = _KEPT.open(key) if all(prints) else None
            store = open_tokens(file) if file else None
    if store is None:
        store = tokenize(task, split, vocabularies, _expected_rows(task, split))
        # Data that changed while it was read must not be kept under its old key.
        if _key(task, split, prints, store.facts["digest"]) != key:
            key = ""
        elif all(prints) and (reason := _KEPT.keep(key, store.file)):
            log.info(
                f"The tokens of {task.describe(split)} are not kept for the next run, since "
                f"{reason}. MTF_MODEL_CACHE names the cache's folder, or is 'off'."
            )
    _in_use[task][split] = (key, vocabularies, store)
    task.tell([(level, text) for level, text in store.facts["notices"]])
    return store


def _key(task: FileTask, split: str, prints: list[str | None], digest: str | None = None) -> str:
    """Hashes all that decides a split's tokens, and the names that its notices quote.

    Files are known by their bytes. Other rows are read for their `digest`, unless it is given.
    """
    content = _hashes_of_files(task.files[split]) or digest or _digest_of_examples(task, split)
    versions = [cache.source_digest(), *map(_version, _READERS)]
    reading = [task.reading.given(), repr(task.holdout), split == "test", task.describe(split)]
    return hashlib.sha256(json.dumps([content, reading, prints, versions]).encode()).hexdigest()


def _hashes_of_files(data: Any) -> list[str] | None:
    """Returns None for a pipe, and for a file that cannot be read, whose reader will say why."""
    paths = paths_in(data)
    if not paths or any(p == "-" or (storage.is_local(p) and not os.path.isfile(p)) for p in paths):
        return None
    hashes = [repr(list_files(data))]
    try:
        for path in paths:
            with storage.open_binary(path) as file:
                hashes.append(hashlib.file_digest(cast(Any, file), "sha256").hexdigest())
    except OSError:
        return None
    return hashes


def _digest_of_examples(task: FileTask, split: str) -> str:
    digest = ContentDigest()
    for block in blocks_of(task.read(split, [])):
        digest.add(block)
    return str(digest)


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _expected_rows(task: FileTask, split: str) -> int | None:
    """Estimates a split's rows for the progress bar, if they are lines of local files."""
    files = [getattr(file, "inputs", file) for file in list_files(task.files[split])]
    paths = [path for path in map(str, files) if path.endswith(_LINE_SUFFIXES)]
    if not paths or len(paths) < len(files) or not all(map(os.path.isfile, paths)):
        return None
    lines = 0
    for path in paths:
        with open(path, "rb") as file:
            while block := file.read(_BLOCK_BYTES):
                lines += block.count(b"\n")
    return lines or None

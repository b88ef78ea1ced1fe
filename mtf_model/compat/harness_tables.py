"""Keeps the headers of lm-evaluation-harness's table of results."""

import importlib


def repair() -> None:
    """Gives pytablewriter 0.38 the later name of its headers, which is the one the harness sets.

    Later releases depend on chardet below 7, so installers choose 0.38 beside this package.
    """
    library = importlib.import_module("pytablewriter")
    if hasattr(library.MarkdownTableWriter, "headers"):
        return
    for writer in (library.MarkdownTableWriter, library.LatexTableWriter):
        writer.headers = writer.header_list
    # That release also forks workers for each table, which can hang beside JAX's threads.
    extractor = importlib.import_module("dataproperty").DataPropertyExtractor
    extractor.max_workers = property(lambda _: 1, lambda *_: None)

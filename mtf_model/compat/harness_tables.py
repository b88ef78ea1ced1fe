"""Keeps the headers of lm-evaluation-harness's table of results."""

import importlib


def repair() -> None:
    """Gives pytablewriter 0.38 the later name of its headers, which is the one the harness sets.

    Later releases depend on chardet below 7, so installers choose 0.38 beside this package.
    """
    library = importlib.import_module("pytablewriter")
    for writer in (library.MarkdownTableWriter, library.LatexTableWriter):
        if not hasattr(writer, "headers"):
            writer.headers = writer.header_list

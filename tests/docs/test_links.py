"""Links between the docs lead to files and headings that exist, and no page is left out."""

import os
import re
import tomllib

import pytest
import toy
from pages import PAGES, anchors_of, links_of

pytestmark = pytest.mark.quick


def targets_of(page):
    """Yields the file, from the checkout's root, and the anchor of each link that stays in it."""
    for link in links_of(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (
                os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page,
                anchor,
            )


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in targets_of(page):
        assert (toy.ROOT / file).exists(), file
        assert not anchor or anchor in anchors_of(file), f"{file}#{anchor}"


def test_every_page_can_be_reached_from_the_readme():
    listed = {"README.md", *(file for file, _ in targets_of("README.md"))}
    reached = listed | {file for page in listed & set(PAGES) for file, _ in targets_of(page)}
    assert set(PAGES) - reached == set()


def test_the_architecture_page_has_the_folders_in_the_order_that_ci_enforces():
    project = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())
    _main, *layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    table = (toy.ROOT / "docs/architecture.md").read_text().partition("## The folders")[2]
    cells = re.findall(r"^\| (`.*?) \|", table.partition("\n## ")[0], re.MULTILINE)
    assert [set(re.findall(r"`(\w+)", cell)) for cell in cells] == [
        set(layer.split(" | ")) for layer in layers
    ]

"""Runs the examples of the README and the docs. docs/development.md says how to write one."""

import ast
import itertools
import pathlib
import shlex
import shutil
import subprocess
import sys

import pytest
import shell
import stand_ins
import toy
from pages import NOT_CODE, PAGES, RUNNABLE, Block, blocks_of

from mtf_model.cli import legacy_flags
from mtf_model.cli.parser import build_parser
from mtf_model.train.run import RunLength

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
EXEMPT = [block for block in BLOCKS if block.reason]
MAX_STEPS = 2


def is_run(block):
    return block.language in RUNNABLE and not (block.reason or block.file)


def imports_of(source):
    nodes = ast.walk(ast.parse(source))
    return [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def needs_torch(block):
    modules = {line.split()[1].partition(".")[0] for line in imports_of(block.text)}
    return bool(modules & {"torch", "transformers"})


@pytest.fixture(scope="module")
def starting_files(tmp_path_factory):
    """The folder that every page starts with, and a fine-tuned model's directory."""
    folder, scratch = (tmp_path_factory.mktemp(name) for name in ("files", "scratch"))
    stand_ins.write_data(folder)
    stand_ins.write_presets(folder)
    stand_ins.write_models(folder, scratch)
    return folder, scratch / "intents"


@pytest.fixture
def run_blocks(request, tmp_path, monkeypatch):
    """Runs blocks in order, in a new folder, with every run cut to a few steps."""
    real_last_step = RunLength.last_step

    def last_step(length, start, *more):
        return min(real_last_step(length, start, *more), start.step + MAX_STEPS)

    monkeypatch.setattr(RunLength, "last_step", last_step)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.chdir(tmp_path)

    def run(blocks):
        names = {"__name__": "__main__"}
        for block in blocks:
            if block.file:
                (tmp_path / block.file).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / block.file).write_text(block.text, encoding="utf-8")
            elif not is_run(block):
                continue
            elif block.language == "sh":
                assert shell.run(block.text) == 0, f"The block at {block} failed:\n{block.text}"
            elif needs_torch(block):
                torch_python = request.getfixturevalue("torch_python")
                subprocess.run([torch_python, "-c", block.text], check=True)
            else:
                # The blank lines make a traceback give the line in the page.
                source = "\n" * block.line + block.text
                exec(compile(source, toy.ROOT / block.page, "exec"), names)

    return run


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if is_run(block)}))
def test_the_examples_run(page, starting_files, run_blocks, tmp_path):
    files, tuned = starting_files
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    # The README and the guides must make all else themselves.
    if pathlib.Path(page).parent.name == "docs":
        shutil.copytree(tuned, tmp_path / "runs/intents")
    run_blocks(blocks_of(page))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("python", "mtf.tanh", NameError),
        ("sh", "mtf-model data missing.csv\ntrue", AssertionError),
        ("sh", "mtf-model train --no_such_flag | cat", AssertionError),
    ],
)
def test_a_broken_example_fails(language, text, error, run_blocks):
    with pytest.raises(error):
        run_blocks([Block("page.md", 1, language, text, None, None)])


@pytest.mark.quick
def test_every_block_names_a_known_language():
    assert [str(b) for b in BLOCKS if b.language not in (*RUNNABLE, *NOT_CODE)] == []


def check_commands(script):
    """Gives the real parser the flags of each `mtf-model`, and looks for the checkout's scripts."""
    subprocess.run(["bash", "-n", "-c", script], check=True)
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for place, word in enumerate(words):
            if word.startswith(("scripts/", "benchmarks/", "examples/")):
                assert (toy.ROOT / word).exists(), word
            if word.endswith("mtf-model") or (word == "--" and words[0] == "scripts/launch-tpu"):
                rest = words[place + 1 :]
                flags = list(itertools.takewhile(lambda w: w not in ("|", ">", "<", "&"), rest))
                is_legacy = flags[0].startswith("-")
                (legacy_flags.parse if is_legacy else build_parser().parse_args)(flags)


@pytest.mark.parametrize("block", EXEMPT, ids=str)
def test_an_example_that_is_not_run_is_still_well_formed(block):
    if block.language == "sh":
        check_commands(block.text)
    else:
        exec("\n".join(imports_of(block.text)), {})
    pytest.skip(f"{block} was parsed but not run: {block.reason}")


def test_a_wrong_flag_is_found_without_running_it():
    with pytest.raises(SystemExit):
        check_commands("scripts/launch-tpu --name a --zone b -- plan \\\n --tpu_topolgy v4-8")

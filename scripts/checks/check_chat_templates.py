"""Checks every chat template that TRL ships against transformers' `apply_chat_template`.

Usage: .venv/bin/python scripts/checks/check_chat_templates.py [--python PYTHON] [NAME ...]

PYTHON is an interpreter that has TRL. Each template gets a small tokenizer with its control tokens,
and seeded conversations of each kind. A kind passes if every answer is learned after the prompt
that transformers gives for it, or if the conversation is refused with a reason. The script prints
those reasons, and fails if any tokens differ.
"""

import argparse
import collections
import pathlib
import random
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

import chat_models  # noqa: E402
import chat_oracle  # noqa: E402
import jinja2  # noqa: E402

from mtf_model import UsageError  # noqa: E402

_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>"
)
_CONVERSATIONS_OF_A_KIND = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--python", default=str(ROOT / ".venv-torch/bin/python"))
    flags = parser.parse_args()
    paths = [p for p in _templates(flags.python) if p.stem in flags.names or not flags.names]
    totals = collections.Counter[str]()
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = _check(path.read_text(encoding="utf-8"), pathlib.Path(folder))
        for (verdict, kind, reason), count in outcomes.items():
            totals[verdict] += count
            if verdict != "equal":
                print(f"{path.stem}, {kind}: {verdict}: {reason}")
    print(f"{len(paths)} templates. Conversations: {dict(totals)}")
    if totals["DIFFERENT"] or not totals["equal"]:
        raise SystemExit(1)


def _templates(python: str) -> list[pathlib.Path]:
    program = "import importlib.util; print(importlib.util.find_spec('trl').origin)"
    found = subprocess.run([python, "-c", program], capture_output=True, text=True)
    if found.returncode:
        raise SystemExit(f"{python} has no TRL. Run: {python} -m pip install trl")
    return sorted((pathlib.Path(found.stdout.strip()).parent / "chat_templates").glob("*.jinja"))


def _check(template: str, folder: pathlib.Path) -> collections.Counter[tuple[str, str, str]]:
    special = sorted(set(_CONTROL_TOKEN.findall(template)))
    oracle = chat_oracle.Oracle(chat_models.write_tokenizer(folder, template, special, "</s>"))
    outcomes, generator = collections.Counter[tuple[str, str, str]](), random.Random(0)
    for kind in ("plain", *chat_oracle.FEATURES):
        for _ in range(_CONVERSATIONS_OF_A_KIND):
            messages, tools = chat_oracle.conversation(generator, [kind], ["</s>", *special])
            verdict, reason = "equal", ""
            try:
                oracle.check(messages, tools)
            except UsageError as error:
                verdict, reason = "refused", re.split(r" (?:of the answer|such as) ", str(error))[0]
            except (jinja2.TemplateError, TypeError) as error:
                verdict, reason = "only transformers fails", str(error)
            except AssertionError as error:
                verdict, reason = "DIFFERENT", f"{error} {messages}"
            outcomes[verdict, kind, reason] += 1
    return outcomes


if __name__ == "__main__":
    main()

"""Times mtf_model beside its peers on T5-Small, taking turns on the same cores."""

import argparse
import os
import pathlib
import tempfile

import calls
import chats
import defaults
import features
import harness
import large_data
import rewards
import scoring_work
import serving
import starting
import translation
import trimming
import tuning
import whole_commands
from entrants import Entrants

_CALLS = (
    calls.train,
    calls.train_bfloat16,
    tuning.lora_step,
    rewards.grpo_step,
    calls.decode,
    calls.short,
    calls.prompts,
    starting.one_line,
    starting.depth,
)
_COMMANDS = (
    starting.first_step,
    features.features,
    scoring_work.scoring,
    harness.multiple_choice,
    large_data.million_rows,
    large_data.ten_million_rows,
    whole_commands.finetune,
    defaults.defaults,
    trimming.trimming,
    tuning.lora,
    tuning.distillation,
    tuning.dpo,
    chats.chat_lora,
    chats.chat_dpo,
    rewards.grpo_intents,
    rewards.grpo_format,
    rewards.grpo_chrf,
    whole_commands.translate,
    whole_commands.greedy,
    translation.paragraphs,
    translation.mbr,
    serving.serving,
    serving.chat_serving,
)
_DATA_FILES = (
    "banking77/train.csv",
    "banking77/test.csv",
    "ntrex/newstest2019.en.txt",
    "ntrex/newstest2019.de.txt",
)


def main() -> None:
    parts = {part.__name__: part for part in (*_CALLS, *_COMMANDS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        default=pathlib.Path(__file__).resolve().parents[2] / "shared/data",
        help=f"a folder with {', '.join(_DATA_FILES)}",
    )
    flags = parser.parse_args()
    chosen = [parts[name] for name in flags.only]
    missing = [name for name in _DATA_FILES if not (flags.data / name).is_file()]
    if missing and set(chosen) & set(_COMMANDS):
        parser.error(
            f"--data={flags.data} lacks {', '.join(missing)}. Give the folder that has them, or "
            f"--only {' '.join(part.__name__ for part in _CALLS)}."
        )
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        entrants = Entrants(pathlib.Path(folder))
        print("| Work: the other side | Ours | Theirs | Ratio |\n|---|---|---|---|")
        for number, part in enumerate(chosen):
            os.environ["MTF_MODEL_CACHE"] = f"{folder}/cache-{number}"
            try:
                part(entrants, flags.turns if part in _CALLS else flags.data)
            except SystemExit as failure:  # The other parts are still worth having.
                failures.append(f"{part.__name__}: {failure}")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()

"""The work that every contender does, and the protocol by which it is timed.

A contender is started as `SCRIPT WORKLOAD MODEL PRECISION`. It does the workload once for each line
on its standard input, and answers each with a line of JSON.
This file must also run on the original's Python 3.10.
"""

import json
import os
import pathlib
import re
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

VOCAB_SIZE = 32100
TRAIN_ROWS, TRAIN_LENGTHS = 8, {"inputs": 128, "targets": 32}
DECODE_ROWS, DECODE_LENGTHS = 16, {"inputs": 64, "targets": 32}
SHORT_TEXT, SHORT_LENGTHS = (
    "translate English to German: The house is small.",
    {"inputs": 16, "targets": 16},
)
PROMPTS, PROMPT_LENGTHS = 16, {"inputs": 256, "targets": 64}
LEARNING_RATE, LORA_RANK = 0.001, 8
# TRL's batch. Ours is packed, and chosen from the data.
CHATS_A_STEP = 8
# A step of GRPO has a group for each of these, and every output has this many tokens.
GRPO_PROMPTS = [
    [{"role": "user", "content": f"Explain to a child of ten {topic}."}]
    for topic in ("why the sky is blue", "how a bank works", "what a vaccine is", "why we sleep")
]
GROUP_SIZE, GRPO_TOKENS, GRPO_RATE = 8, 64, 1e-4
# How the line begins in which a command reports its first step.
FIRST_STEP = "Training step 1/"
# Banking77 packs into about 30 examples a batch at these lengths.
FINETUNING_ROWS, FINETUNING_LENGTHS, FINETUNING_EXAMPLES = 4, "inputs=128,targets=72", 30
# The rate falls to 0 along half a cosine.
FINETUNING_STEPS, FINETUNING_RATE = 150, 0.01
TRANSLATION_PREFIX, TRANSLATION_LIMIT, BEAMS, ALPHA = "translate English to German: ", 256, 4, 0.6
# CTranslate2 has no min_p, so both sides sample from the likeliest few. It takes MBR_BATCH lines.
MBR_SAMPLES, MBR_TOP_K, MBR_BATCH = 16, 10, 8
# With this, every row takes all 32 greedy steps.
NEVER_END = "Unitransformer.sample_autoregressive.never_end = True"


def random_ids(rows: int, length: int) -> np.ndarray:
    """Returns full rows, each ending in the end-of-sequence token."""
    ids = np.random.default_rng(length).integers(3, 32000, (rows, length), np.int32)
    ids[:, -1] = 1
    return ids


def train_batch() -> dict[str, np.ndarray]:
    return {side: random_ids(TRAIN_ROWS, length) for side, length in TRAIN_LENGTHS.items()}


def decode_batch() -> np.ndarray:
    return random_ids(DECODE_ROWS, DECODE_LENGTHS["inputs"])


def prompts() -> list[str]:
    """Returns texts in which each word is one of GPT-2's tokens."""
    words = re.findall(r"\w+", "the old red dog sees a small cat and finds new roads near rivers")
    chosen = np.random.default_rng(0).choice(words, (PROMPTS, PROMPT_LENGTHS["inputs"] - 1))
    return [" ".join(["The", *row]) for row in chosen]


def decoder_batch() -> list[str]:
    """Returns four texts that each fill a row of a decoder's training."""
    return [text.rpartition(" ")[0] for text in prompts()[:4]]


class Turns:
    """Times the work between `begin` and `end`. `begin` waits for the contender's turn."""

    def begin(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)
        self._start = time.perf_counter()

    def end(self, result: Any = None) -> None:
        seconds = time.perf_counter() - self._start
        print(json.dumps({"seconds": seconds, "result": result, "peak": peak()}), flush=True)

    def repeat(self, work: Callable[[], Any]) -> None:
        while True:
            self.begin()
            self.end(work())


def repeat_call(file: str, call: Callable[..., Any]) -> None:
    """Repeats `call(method, arguments, keywords)` with a file's, and reports its result's size."""
    given = json.loads(pathlib.Path(file).read_text())

    def size() -> float:
        return float(sum(len(x) if isinstance(x, str) else np.abs(x).sum() for x in call(*given)))

    Turns().repeat(size)


def length_reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that neither side can skip one."""
    return [float(len(str(completion))) for completion in completions]


def peak() -> int:
    """Returns this process's peak memory in KiB. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_bfloat16() -> bool:
    """Whether the hardware multiplies in bfloat16. Without that, float32 is the quicker."""
    features = set(pathlib.Path("/proc/cpuinfo").read_text().split())
    return bool(shutil.which("nvidia-smi") or features & {"avx512_bf16", "amx_bf16", "bf16"})

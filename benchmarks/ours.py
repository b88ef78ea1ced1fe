"""`mtf_model` as a contender, through its public interface, on its default runtime."""

import functools
import os
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
import seqio
import tensorflow as tf
import workloads

import mtf_model
from mtf_model import MtfModel


def random_task() -> seqio.Task:
    def rows(split: str, shuffle_files: bool) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(workloads.train_batch()).repeat()

    feature = seqio.Feature(seqio.PassThroughVocabulary(workloads.VOCAB_SIZE, eos_id=1))
    source = seqio.FunctionDataSource(rows, ["train"])
    return seqio.Task("random", source, {"inputs": feature, "targets": feature})


def train(model_dir: str, precision: str, task: Any = None, **options: Any) -> None:
    def between_steps(record: dict) -> None:
        turns.end(record["objective" if "teacher" in options else "loss"])
        turns.begin()

    turns = workloads.Turns()
    model = MtfModel(
        tempfile.mkdtemp(dir=model_dir),
        learning_rate_schedule=workloads.LEARNING_RATE,
        precision=precision,
        # One step at a time, so that nothing runs during the other contender's turn.
        iterations_per_loop=1,
        log_every=1,
        callbacks=[between_steps],
        **{"batch_size": workloads.TRAIN_ROWS, "sequence_length": workloads.TRAIN_LENGTHS}
        | options,
    )
    turns.begin()
    model.train(task or random_task(), 10**6, model_dir)


def train_decoder(model_dir: str, precision: str) -> None:
    texts, length = workloads.decoder_batch(), workloads.PROMPT_LENGTHS["inputs"]
    task = mtf_model.register_task("texts", [{"targets": text} for text in texts])
    train(model_dir, precision, task, batch_size=len(texts), sequence_length=length)


def distil(model_dir: str, precision: str) -> None:
    train(model_dir, precision, teacher=model_dir, teacher_temperature=1.0, teacher_weight=0.5)


def train_lora(model_dir: str, precision: str) -> None:
    train(model_dir, precision, lora_rank=workloads.LORA_RANK)


def grpo(name: str, precision: str) -> None:
    def between_steps(record: dict) -> None:
        turns.end([record["output_length"], record["equal_groups"]])
        turns.begin()

    turns, rows = workloads.Turns(), [{"prompt": each} for each in workloads.GRPO_PROMPTS]
    task = mtf_model.register_task("rl", rows, objective="grpo", reward=workloads.length_reward)
    model = MtfModel(
        tempfile.mkdtemp(dir=os.path.dirname(os.environ["MTF_MODEL_CACHE"])),
        lora_rank=workloads.LORA_RANK,
        learning_rate=workloads.GRPO_RATE,
        group_size=workloads.GROUP_SIZE,
        prompts_per_step=len(rows),
        sampling=dict.fromkeys(("min_new_tokens", "max_new_tokens"), workloads.GRPO_TOKENS),
        precision=precision,
        iterations_per_loop=1,
        log_every=1,
        callbacks=[between_steps],
    )
    turns.begin()
    model.finetune(task, 10**6, name)


def decode(model_dir: str, precision: str) -> None:
    model = MtfModel(
        model_dir,
        vocabulary=seqio.PassThroughVocabulary(workloads.VOCAB_SIZE, eos_id=1),
        batch_size=workloads.DECODE_ROWS,
        sequence_length=workloads.DECODE_LENGTHS,
        **_options(precision),
        extra_gin_bindings=[workloads.NEVER_END],
    )
    inputs = workloads.decode_batch()[:, :-1].tolist()  # The model adds the last token itself.
    workloads.Turns().repeat(lambda: model.generate(inputs))


def short(model_dir: str, precision: str) -> None:
    model = MtfModel(
        model_dir,
        sequence_length=workloads.SHORT_LENGTHS,
        **_options(precision),
    )
    workloads.Turns().repeat(lambda: model.generate(workloads.SHORT_TEXT))


def prompts(model_dir: str, precision: str) -> None:
    model = MtfModel(
        model_dir,
        sequence_length=workloads.PROMPT_LENGTHS,
        **_options(precision),
        extra_gin_bindings=[workloads.NEVER_END],
    )
    texts = workloads.prompts()
    workloads.Turns().repeat(lambda: [text.strip() for text in model.generate(texts)])


def call(name: str, precision: str, file: str) -> None:
    load = functools.cache(functools.partial(MtfModel.from_pretrained, **_options(precision)))

    def run(method: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        draft = {"draft": load(keywords["draft"])} if "draft" in keywords else {}
        found = getattr(load(name), method)(*arguments, **keywords | draft)
        return found[0] if method == "score" else found

    workloads.repeat_call(file, run)


def _options(precision: str) -> dict[str, str]:
    return {"quantize" if precision == "int8" else "precision": precision}


def products(_: str, precision: str) -> None:
    """Finds the machine's best rate of matrix products, in FLOP a second, under NumPy or XLA."""
    host = np.ones((2048, 2048), np.float32)
    device = jax.numpy.asarray(host, precision)
    ways = [
        lambda: (device @ device).block_until_ready(),
        *([lambda: host @ host] if precision == "float32" else []),
    ]

    def rate(way: Any) -> float:
        start = time.perf_counter()
        way()
        return 2 * 2048**3 / (time.perf_counter() - start)

    workloads.Turns().repeat(lambda: max(rate(way) for way in ways * 3))


def compiling(layers: str, precision: str) -> None:
    """Builds, lowers and compiles the train step of T5-Small at another depth, with no cache."""
    from mtf_model.backends.xla.compiling import compile_training
    from mtf_model.backends.xla.placement import Placement, devices_for
    from mtf_model.convert.stablehlo import trace_train_step

    os.environ["MTF_MODEL_CACHE"] = "off"
    model = MtfModel(
        "unused",
        gin_file="t5.1.0.small",
        extra_gin_bindings=f"num_layers = {layers}",
        batch_size=workloads.TRAIN_ROWS,
        sequence_length=workloads.TRAIN_LENGTHS,
        precision=precision,
    )
    # `plan(compile=True)` would also build a second graph, for its estimates.
    spec = model._workspace.builder.for_planning(None, None)
    placement = Placement(spec.plan.mesh, devices_for(spec.plan, spec.settings), False)

    def build_lower_and_compile() -> None:
        compile_training(trace_train_step(spec, 0, 10**6), placement, spec.settings)

    workloads.Turns().repeat(build_lower_and_compile)


if __name__ == "__main__":
    mtf_model.tune_process()
    training = (train, train_lora, train_decoder, distil, grpo, products, compiling)
    jobs = {job.__name__: job for job in (*training, decode, short, prompts, call)}
    jobs[sys.argv[1]](*sys.argv[2:])

"""The flags of `t5_mesh_transformer`, which `mtf-model` takes when it is given no command."""

import argparse
from collections.abc import Sequence
from typing import Any

from mtf_model.config.settings import RUNTIMES
from mtf_model.parallel.precision import FORMATS

API_MODES = ("train", "finetune", "eval", "predict", "export_predict", "export_score", "score")
# With --use_model_api: each flag's type and default.
API_FLAGS: dict[str, tuple[Any, Any]] = {
    "batch_size": (int, 1),
    "input_sequence_length": (int, 512),
    "target_sequence_length": (int, 512),
    "train_steps": (int, 1000),
    "mixture_or_task": (str, "wmt_t2t_ende_v003"),
    "pretrained_model_dir": (str, ""),
    "checkpoint_mode": (str, "latest"),
    "checkpoint_steps": (lambda text: [int(step) for step in text.split(",") if step], []),
    "eval_summary_dir": (str, ""),
    "eval_split": (str, "validation"),
    "input_file": (str, ""),
    "target_file": (str, ""),
    "output_file": (str, ""),
    "export_dir": (str, ""),
    "beam_size": (int, None),
    "temperature": (float, None),
    "keep_top_k": (int, None),
}
_SWITCHES = ("use_model_api", "skip_all_gin_unknowns", "logtostderr", "alsologtostderr")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="t5_mesh_transformer",
        description="Runs what gin's utils.run describes, or one MtfModel method.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model_dir", default="/tmp/transformer_standalone")
    for name in (
        "tpu",
        "tpu_job_name",
        "tpu_zone",
        "gcp_project",
        "tpu_topology",
        "t5_tfds_data_dir",
    ):
        add(f"--{name}")
    add("--model_parallelism", type=int)
    for name in ("gin_file", "gin_param", "module_import"):
        add(f"--{name}", action="append", default=[])
    for name in (
        "gin_location_prefix",
        "additional_task_cache_dirs",
        "additional_deprecated_gin_references",
    ):
        add(
            f"--{name}",
            type=lambda text: list(filter(None, text.split(","))),
            default=[],
            metavar="A,B",
        )
    for name in _SWITCHES:
        add(f"--{name}", nargs="?", type=_truth, const=True, default=False, metavar="BOOL")
        add(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
    add("--runtime", choices=RUNTIMES)
    add("--precision", choices=FORMATS)
    add("--vocabulary", metavar="FILE")

    add = parser.add_argument_group("with --use_model_api").add_argument
    add("--mode", choices=API_MODES)
    for name, (kind, _) in API_FLAGS.items():
        add(f"--{name}", type=kind)
    return parser.parse_args(arguments)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} must be true or false")
    return text.lower() in ("true", "t", "1")

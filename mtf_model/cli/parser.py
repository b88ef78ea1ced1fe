"""The commands and their flags. Nothing here loads TensorFlow, so `--help` answers at once."""

import argparse
from collections.abc import Callable
from typing import Any

from mtf_model import __version__
from mtf_model.cli import commands, values
from mtf_model.convert import EXPORT_FORMATS, PROGRAMS
from mtf_model.data import OBJECTIVES
from mtf_model.plan.precision import ACTIVATION_FORMATS, FORMATS, QUANTIZED_FORMATS
from mtf_model.plan.settings import MODEL_TYPES, RUNTIMES

_DATA_HELP = "a CSV, TSV, JSON or text file, a glob, or INPUTS,TARGETS for parallel files"
_PRETRAINED_HELP = "a name on the Hugging Face Hub, its folder, or a model directory"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtf-model",
        description="Train, evaluate and run Mesh TensorFlow transformers such as T5.",
        epilog="For example: mtf-model train --model_dir runs/mine --pretrained "
        "google-t5/t5-small --data train.csv --steps 300. With no command, it takes the flags of "
        "t5_mesh_transformer: see --helpfull.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[..., None], summary: str, *adders: Any) -> None:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        for add_flags in adders:
            add_flags(sub)

    of_a_model = (_model, _hardware)
    command(
        "train",
        commands.train,
        "Train or fine-tune a model. Run again, it resumes and stops at the same step.",
        *(_model_dir, _examples, _training, _watching, *of_a_model),
    )
    command(
        "eval",
        commands.evaluate,
        "Print the loss and metrics on a file or a task.",
        *(_model_dir, _examples, _evaluation, _checkpoint, _quantize, *of_a_model),
    )
    command(
        "predict",
        commands.predict,
        "Write one line of output for each line of input.",
        *(_model_dir, _prediction, _decoding, _checkpoint, _quantize, *of_a_model),
    )
    command(
        "score",
        commands.score,
        "Print the log-likelihood of each example's targets, in nats.",
        *(_model_dir, _examples, _output_file, _checkpoint, _quantize, *of_a_model),
    )
    command(
        "import",
        commands.import_model,
        "Make a model directory from a pretrained model.",
        *(_source, _model_dir, _checkpoint, _model),
    )
    command(
        "export",
        commands.export,
        "Write a model as a TensorFlow SavedModel, a Hugging Face folder or StableHLO.",
        *(_model_dir, _exporting, _checkpoint, _model, _mesh),
    )
    command(
        "plan",
        commands.plan,
        "Show what a training run would use, without running it.",
        *(_planning, *of_a_model),
    )
    command("report", commands.report, "Plot a run's curves.", _model_dir, _picture)
    command("vocabulary", commands.vocabulary, "Train a SentencePiece vocabulary.", _vocabulary)
    command("data", commands.show_data, "Print a file's examples as JSON Lines.", _data_files)
    return parser


def _model_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_dir", required=True, metavar="DIR", help="the model's directory")


def _source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=_PRETRAINED_HELP)
    _checkpoint_dtype(parser)


def _checkpoint_dtype(parser: Any) -> None:
    parser.add_argument("--checkpoint_dtype", choices=FORMATS, help="default float32")


def _checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint_step",
        type=values.checkpoint_step,
        default=-1,
        metavar="STEP",
        help="a step, or best; default the latest",
    )


def _quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize", choices=QUANTIZED_FORMATS, help="multiply in int8: quicker, and less exact"
    )


def _early_stopping(parser: Any) -> None:
    parser.add_argument(
        "--early_stopping",
        action="store_true",
        help="end a beam search once no live beam is among the best",
    )


def _output_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_file", metavar="FILE", help="default standard output")


def _columns(parser: Any) -> None:
    parser.add_argument(
        "--columns",
        metavar="A,B",
        help="names or numbers of the inputs' and targets' columns; default inputs and targets, "
        "or the two columns of a two-column file",
    )


def _data_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=_DATA_HELP)
    _columns(parser)


def _examples(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", nargs="+", action="extend", metavar="FILE", help=_DATA_HELP)
    source.add_argument("--task", metavar="NAME", help="a seqio task or mixture")
    group.add_argument("--split", help="of --task; default train, or else validation")
    _columns(group)


def _metrics(parser: Any) -> None:
    parser.add_argument("--metrics", metavar="A,B", help="such as bleu,rouge; default accuracy")


def _training(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    length = group.add_mutually_exclusive_group(required=True)
    length.add_argument(
        "--steps", type=int, metavar="N", help="the step to stop at; extra steps with --pretrained"
    )
    length.add_argument("--epochs", type=float, metavar="N", help="passes over the data")
    add = group.add_argument
    add("--pretrained", metavar="NAME_OR_DIR", help=_PRETRAINED_HELP)
    add(
        "--learning_rate",
        dest="learning_rate_schedule",
        type=float,
        metavar="RATE",
        help="a constant rate; default the noam schedule",
    )
    add("--variable_filter", metavar="REGEX", help="train only the variables that match")
    add("--clip_gradient_norm", type=float, metavar="NORM", help="default no clipping")
    add("--objective", choices=OBJECTIVES, help="pre-train on the plain text of --data")
    _microbatches(group)
    add("--save_every", dest="save_checkpoints_steps", type=int, metavar="N", help="default 5000")
    add("--keep_checkpoint_max", type=int, metavar="N", help="default all")
    add("--iterations_per_loop", type=int, metavar="N", help="default 100")
    _checkpoint_dtype(group)


def _watching(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("watching a run")
    add = group.add_argument
    add("--log_every", type=int, metavar="N", help="steps to a line of metrics.jsonl; default 10")
    add("--validation", nargs="+", metavar="FILE", help="data to validate on, with --data")
    add("--validate_every", type=int, metavar="N", help="default at each save, and at the end")
    _metrics(group)
    add("--best_metric", metavar="NAME", help="picks the best checkpoint; default loss")
    add("--patience", type=int, metavar="N", help="stop after N validations with no new best")
    add("--profile", action="store_true", default=None, help="write a trace of a few steps")


def _evaluation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _metrics(parser)
    parser.add_argument("--beam_size", type=int, metavar="N", help="default greedy decoding")
    _early_stopping(parser)
    parser.add_argument("--summary_dir", metavar="DIR", help="default DIR/<split>_eval")


def _exporting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=EXPORT_FORMATS, default="saved_model", help="default saved_model")
    add("--export_dir", metavar="DIR", help="default inside --model_dir")
    add("--program", choices=PROGRAMS, help="for stablehlo; default decode")
    add("--steps", type=int, metavar="N", help="the step at which a train program's schedule ends")
    add("--eval_with_score", action="store_true", help="serve scores in place of outputs")
    add("--beam_size", type=int, metavar="N", help="default greedy decoding")
    add("--temperature", type=float, metavar="T", help="sample; 1.0 follows the model")
    add("--top_k", "--keep_top_k", type=int, metavar="K", help="sample among the K likeliest")


def _planning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model_dir", metavar="DIR", help="a model to plan for")
    add("--pretrained", metavar="NAME_OR_DIR", help=_PRETRAINED_HELP)
    add("--vocab_size", type=int, metavar="N", help="stands in for a vocabulary; default 32100")
    add("--compile", action="store_true", help="add the compiler's own figures")
    add("--json", action="store_true", help="print one JSON object")
    _microbatches(parser)


def _microbatches(parser: Any) -> None:
    parser.add_argument(
        "--microbatches", type=int, metavar="N", help="parts of a batch, run in turn"
    )


def _picture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output_file", metavar="FILE", help=".png, .svg or .pdf; default DIR/report.png"
    )


def _vocabulary(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="FILE", help=_DATA_HELP)
    _columns(parser)
    add("--output_file", required=True, metavar="FILE", help="such as spiece.model")
    add("--vocab_size", type=int, default=32000, metavar="N", help="default 32000")
    add("--extra_ids", type=int, default=100, metavar="N", help="for span corruption; default 100")


def _prediction(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input_file", required=True, metavar="FILE", help="- for standard input")
    _output_file(parser)


def _decoding(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding (greedy by default)")
    add = group.add_argument
    add("--beam_size", type=int, metavar="N", help="search with N beams")
    add("--alpha", type=float, help="the exponent of the length penalty; default 0.6")
    _early_stopping(group)
    add("--n_best", type=int, metavar="N", help="print the N best with scores, as JSON Lines")
    add("--temperature", type=float, metavar="T", help="sample; 1.0 follows the model")
    add("--top_k", "--keep_top_k", type=int, metavar="K", help="sample among the K likeliest")
    add("--top_p", type=float, metavar="P", help="sample within this much probability")


def _model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--gin_file", action="append", metavar="FILE", help="a file, or a preset: t5.1.1.small")
    add(
        "--gin_param",
        dest="extra_gin_bindings",
        action="append",
        metavar="BINDING",
        help="such as dropout_rate=0",
    )
    add(
        "--module_import",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that defines tasks or layers",
    )
    add("--vocabulary", metavar="FILE", help="a SentencePiece model, a Hub name, or bytes")
    add("--model_type", choices=MODEL_TYPES, help="default the model's own, or bitransformer")
    add("--batch_size", type=values.batch_size, metavar="N", help="32, or tokens_per_batch=65536")
    add(
        "--sequence_length",
        type=values.sequence_length,
        metavar="N",
        help="512, or inputs=64,targets=16",
    )
    add("--seed", type=int, metavar="N", help="for weights, data order, dropout and sampling")


def _mesh(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("mesh and precision").add_argument
    add("--precision", choices=ACTIVATION_FORMATS, help="default float32 on a CPU, else bfloat16")
    add("--weight_dtype", choices=FORMATS, help="of the weights in memory; default float32")
    add("--tpu_topology", metavar="SLICE", help="such as v3-8 or v5e:2x4")
    add(
        "--model_parallelism",
        type=values.model_parallelism,
        metavar="N",
        help="devices that share one copy of the model, or auto",
    )
    add("--mesh_shape", metavar="SHAPE", help="such as batch:2,model:2")
    add("--layout_rules", metavar="RULES", help="such as batch:batch,heads:model")
    add("--fully_sharded", action="store_true", default=None, help="split weights among replicas")
    add(
        "--scan_layers",
        action="store_true",
        default=None,
        help="compile equal blocks once, as a loop; default only in a deep model",
    )
    add(
        "--no_scan_layers",
        dest="scan_layers",
        action="store_false",
        default=None,
        help="compile every block by itself",
    )


def _hardware(parser: argparse.ArgumentParser) -> None:
    _mesh(parser)
    add = parser.add_argument_group("hardware").add_argument
    add("--runtime", choices=RUNTIMES, help="default auto")
    add("--tpu", metavar="NAME", help="local on a TPU VM or Colab, a name, or grpc://HOST:PORT")
    add("--tpu_zone", metavar="ZONE", help="where the named TPU is")
    add("--gcp_project", metavar="PROJECT", help="whose the named TPU is")
    add("--tpu_job_name", metavar="NAME", help="the job of the TPU's workers")
    add("--pipeline_stages", type=int, metavar="N", help="split the layers among N sets of devices")
    add("--partition", metavar="HOW", help="parameters (default), uniform, type:REGEX, or as 4,9")
    add("--mesh_devices", metavar="A,B", help="such as gpu:0,gpu:1")
    add("--coordinator", metavar="HOST:PORT", help="the first of several hosts; not for a TPU pod")
    add("--hosts", type=int, metavar="N", help="the number of hosts")
    add("--host_index", type=int, metavar="N", help="this host's number, from 0")

"""Serve the model over HTTP, with OpenAI's API."""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import Any

from mtf_model.cli import data_flags, decoding_flags, model_flags
from mtf_model.generate.sampling_params import EvalParams
from mtf_model.server.options import KEY_VARIABLE, ServerOptions

_FLAGS: dict[str, tuple[Any, str, str]] = {
    "host": (str, "ADDRESS", "0.0.0.0 lets other machines in"),
    "port": (int, "PORT", "0 takes any that is free"),
    "api_key": (str, "KEY", f"Require this key. {KEY_VARIABLE} keeps it out of the process list"),
    "served_model_name": (str, "NAME", "Answer only requests for this model name"),
    "allowed_origins": (str, "URL", "Let web pages of these origins call the server. * is any"),
    "slots": (int, "N", "The sequences that are decoded at once"),
    "prefix_cache_bytes": (int, "N", "Memory for what prompts have in common. 0 keeps nothing"),
    "max_queue": (int, "N", "The most sequences running or waiting. More get 429"),
    "max_request_bytes": (int, "N", "The largest body. A larger gets 413"),
    "drain_seconds": (float, "S", "How long requests in progress may take after SIGTERM"),
}


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    group = parser.add_argument_group("server")
    for field in dataclasses.fields(ServerOptions):
        if field.name in _FLAGS:
            kind, metavar, text = _FLAGS[field.name]
            text += "" if field.default is None else f". Default: {field.default}"
            group.add_argument(
                f"--{field.name}",
                type=kind,
                nargs="+" if field.name == "allowed_origins" else None,
                default=field.default,
                metavar=metavar,
                help=text,
            )
    data_flags.add_languages(parser)
    decoding_flags.add_decoding(parser, EvalParams)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    model_flags.open_model(flags).serve(
        checkpoint_step=flags.checkpoint_step,
        source_language=flags.source_language,
        target_language=flags.target_language,
        **{name: getattr(flags, name) for name in _FLAGS},
        **decoding_flags.given_in(flags),
    )

"""Decoding with continuous batching: a finished sequence leaves its slot to one that waits."""

from mtf_model.generate.engine.requests import Constraint, Output, Request, RequestError, Update
from mtf_model.generate.engine.scheduler import Engine, as_finished, engine_for
from mtf_model.generate.engine.support import why_no_engine

__all__ = [
    "Constraint",
    "Engine",
    "Output",
    "Request",
    "RequestError",
    "Update",
    "as_finished",
    "engine_for",
    "why_no_engine",
]

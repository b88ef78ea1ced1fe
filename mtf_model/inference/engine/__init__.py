"""Decoding with continuous batching: a finished sequence leaves its slot to one that waits."""

from mtf_model.inference.engine.requests import (
    MOST_LOG_PROBS,
    Constraint,
    Output,
    Request,
    Update,
)
from mtf_model.inference.engine.scheduler import Engine, engine_for, run_all
from mtf_model.inference.engine.support import why_no_engine

__all__ = [
    "MOST_LOG_PROBS",
    "Constraint",
    "Engine",
    "Output",
    "Request",
    "Update",
    "engine_for",
    "run_all",
    "why_no_engine",
]

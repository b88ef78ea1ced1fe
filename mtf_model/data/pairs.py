"""Forwards two names to `loader/spec.py`."""

from mtf_model.data.packing import PairConverter
from mtf_model.data.tasks import has_pairs

__all__ = ["PairConverter", "has_pairs"]

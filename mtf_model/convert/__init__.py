"""Imports pretrained models, and exports a model in formats that run without this package."""

EXPORT_FORMATS = ("saved_model", "saved_model_ids", "huggingface", "peft", "stablehlo")
PROGRAMS = ("decode", "score", "train")

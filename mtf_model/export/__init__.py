"""Writes a model in other formats. None depends on the runtime or the task that it had."""

EXPORT_FORMATS = ("saved_model", "saved_model_ids", "huggingface", "stablehlo")
PROGRAMS = ("decode", "score", "train")

"""Writes a model in other formats. None depends on the mesh, the runtime or the task it had."""

EXPORT_FORMATS = ("saved_model", "saved_model_ids", "huggingface")

"""The file in which a model directory keeps the templates that its model was trained with."""

import os

from mtf_model.checkpoint.layout import TEMPLATES
from mtf_model.data.files.saved_templates import Saved, Templates
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError
from mtf_model.plan import limits
from mtf_model.system import confinement, json_files, storage, strict_json

_TEXT = json_files.Kind("text or null", lambda value: value is None or isinstance(value, str))
_FIELDS = dict.fromkeys(Templates._fields, _TEXT)


def read_templates(directory: storage.PathLike) -> Saved:
    """Returns a directory's templates, of which most models have none."""
    path = confinement.to_read(storage.as_path(directory), TEMPLATES)
    if not storage.exists(path):
        return {}
    try:
        sources = json_files.read_object(path)
        limits.SOURCES.check_total("Its number of sources", len(sources))
        json_files.check_fields(sources, dict.fromkeys(sources, json_files.OBJECT))
        saved = {}
        for name, fields in sources.items():
            json_files.check_fields(fields, _FIELDS, f"{name}.")
            saved[name] = Templates(*(fields.get(field) or None for field in _FIELDS))
            for template in filter(None, saved[name][:2]):
                Template.parse(template)
    except ValueError as error:
        raise UsageError(
            f"{path} is damaged: {str(error).rstrip('.')}. Restore it from a copy, or remove it "
            "and give --template."
        ) from None
    return saved


def templates_of_pretrained(origin: str) -> Saved:
    """Returns the templates of a model directory or of a checkpoint in one, and else none."""
    folder = os.path.dirname(origin) if storage.exists(f"{origin}.index") else origin
    return read_templates(folder) if storage.is_directory(folder) else {}


def write_templates(directory: str, saved: Saved) -> None:
    """Saves the templates, or removes the file if no source has any."""
    path = os.path.join(directory, TEMPLATES)
    if any(own.template or own.target_template for own in saved.values()):
        sources = {name: own._asdict() for name, own in saved.items()}
        storage.write(path, strict_json.dumps(sources, indent=2) + "\n")
    else:
        storage.remove(path)

"""Checks the options of an export against its format, and passes them to that format's writer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.spec import ModelSpec
from mtf_model.assembly.workspace import Workspace
from mtf_model.checkpoint.templates_file import read_templates
from mtf_model.convert import EXPORT_FORMATS, PROGRAMS
from mtf_model.errors import UsageError, one_of
from mtf_model.inference.decoding import Decoding, choose_decoding
from mtf_model.system import confinement, storage
from mtf_model.system.notices import log
from mtf_model.system.quoting import quoted


@dataclasses.dataclass(frozen=True)
class ExportRequest:
    """The options of `MtfModel.export`. `params` has the options of decoding that were given."""

    format: str
    params: Mapping[str, Any]
    with_score: bool
    program: str | None
    steps: int | None

    def __post_init__(self) -> None:
        decodes = any(self.params.values())
        has_no_program = one_of("format", self.format, EXPORT_FORMATS) in ("huggingface", "peft")
        if has_no_program and (decodes or self.with_score):
            raise UsageError(
                f"format={self.format!r} holds weights only. Leave out the decoding options."
            )
        if self.program is not None and self.format != "stablehlo":
            raise UsageError(
                f"program={self.program!r} applies only to format='stablehlo', and not to "
                f"{self.format!r}. Leave it out, or change the format."
            )
        if (self.program == "train") != (self.steps is not None):
            raise UsageError(
                f"steps={self.steps} and program={self.program!r} do not go together. Give steps "
                "for a train program, and no other: it is the step at which the schedule ends."
            )
        name = one_of("program", self.program_name, PROGRAMS)
        is_at_odds = (decodes and name != "decode") or (self.with_score and name != "score")
        if self.format == "stablehlo" and is_at_odds:
            raise UsageError(
                f"program={name!r} has no use for the decoding options or eval_with_score that "
                "were given. Leave them out, or export another program."
            )

    @property
    def program_name(self) -> str:
        return self.program or ("score" if self.with_score else "decode")

    def decoding(self, spec: ModelSpec) -> Decoding:
        return choose_decoding(spec, **self.params)


def export(
    workspace: Workspace,
    checkpoint_step: int | str,
    vocabulary: Any,
    export_dir: storage.PathLike | None,
    request: ExportRequest,
) -> str:
    """Writes the export, and returns its folder. Only the writer that it needs is imported."""
    directory, builder = workspace.directory, workspace.builder
    step = directory.nearest(checkpoint_step)

    def folder(default: str) -> str:
        path = storage.as_path(export_dir or directory.file(default))
        if not export_dir:
            confinement.refuse_links(path, "give an export_dir")
        if storage.names_in(path):
            raise UsageError(f"export_dir={path!r} is not empty. Choose a new folder.")
        return path

    trained = directory.open(step)
    _warn_of_templates(directory.path)
    if request.format == "stablehlo":
        from mtf_model.convert.stablehlo import export_stablehlo

        spec, name = builder.for_one_program(trained, vocabulary), request.program_name
        if name == "train" and (spec.settings.lora_rank or spec.settings.teacher):
            raise UsageError(
                "program='train' cannot hold the frozen weights that lora_rank or a teacher needs. "
                "Leave out the teacher, and merge adapters with `mtf-model import --lora_rank 0`."
            )
        path, decoding = folder(f"stablehlo-{name}-{step}"), request.decoding(spec)
        record = directory.record(step)
        return export_stablehlo(spec, trained, record, path, name, request.steps, decoding)

    spec = builder.for_estimator(trained, vocabulary, True)
    if request.format == "huggingface":
        from mtf_model.convert.huggingface import export_huggingface

        return export_huggingface(spec, trained.weights, folder(f"huggingface-{step}"))
    if request.format == "peft":
        from mtf_model.convert.peft import export_peft

        return export_peft(spec, trained, directory.record(step), folder(f"peft-{step}"))

    from mtf_model.convert.saved_model import export_saved_model

    path, takes_ids = storage.as_path(export_dir or directory.path), request.format != "saved_model"
    decoding = request.decoding(spec)
    return export_saved_model(directory, spec, step, path, decoding, request.with_score, takes_ids)


def _warn_of_templates(directory: str) -> None:
    templates = dict.fromkeys(own.template for own in read_templates(directory).values())
    if shown := ", ".join(quoted(template) for template in templates if template):
        log.warning(
            f"The model was trained on inputs made with a template: {shown}. An export takes "
            "whole texts, so apply that yourself."
        )

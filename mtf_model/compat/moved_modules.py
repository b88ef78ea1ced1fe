"""Keeps module paths of release 0.1.0 importable, for the programs and pickles that name them."""

import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_PATHS = {
    "checkpoint.gpt2_names": "architectures.gpt2",
    "checkpoint.t5_names": "architectures.t5",
    "checkpoint.weights": "graph.weights",
    "compat.tpu_client": "compat.estimator_hooks",
    "data.byte_level": "vocabulary.byte_level",
    "data.columns": "data.files.columns",
    "data.json_records": "data.files.json_records",
    "data.store": "data.files.store",
    "data.tables": "data.files.tables",
    "data.text": "system.text",
    "data.tokenizing": "vocabulary.tokenizing",
    "data.vocabulary": "vocabulary.vocabularies",
    "export": "convert",
    "export.huggingface": "convert.huggingface",
    "export.saved_model": "convert.saved_model",
    "forecast.footprint": "assembly.footprint",
    "forecast.search": "assembly.mesh_search",
    "forecast.table": "system.figures",
    "graph.attention_cache": "graph.decoding.kv_cache",
    "graph.beam": "graph.decoding.beam",
    "graph.decode": "graph.decoding.decode",
    "graph.pieces": "graph.stages.pieces",
    "graph.pipelined": "graph.stages.pipelined",
    "graph.sampling": "graph.decoding.sampling",
    "hub": "system.hub",
    "importing": "convert.importing",
    "layers.fused_norm": "layers.norms",
    "layers.loss": "graph.objectives.cross_entropy",
    "layers.markers": "layers.compiler_hints",
    "notices": "system.notices",
    "progress": "system.progress",
    "standalone_estimator": "training.estimator",
    "storage": "system.storage",
    "summaries": "system.summaries",
    "training.metrics_file": "checkpoint.metrics_file",
    "training.report": "report.request",
}
_MOVED = {f"mtf_model.{old}": f"mtf_model.{new}" for old, new in _NEW_PATHS.items()}


def install() -> None:
    sys.meta_path.insert(0, _Alias())


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever its module has left in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])

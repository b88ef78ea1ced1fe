"""Makes a `ModelSpec` for each call, from the model's arguments and the call's weights and task."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mtf_model import limits
from mtf_model.backends import hosts
from mtf_model.backends.machine import ThisMachine, UnclaimedMachine
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.overrides import Overrides
from mtf_model.config.plan import Accelerators, Machine, Plan, make_plan
from mtf_model.config.precedence import Configuration, configure
from mtf_model.config.settings import Settings
from mtf_model.errors import UsageError, one_of
from mtf_model.io.messages import log
from mtf_model.loader.spec import ModelSpec, make_spec
from mtf_model.loader.surgery import with_chosen_layers
from mtf_model.models.score import trace_weights
from mtf_model.tokenizers.vocabularies import Vocabularies

_T5_VOCAB_SIZE = 32100
# Settles `model_parallelism="auto"`, given a function that makes the spec with changed settings.
MeshSearch = Callable[[Configuration, Callable[..., ModelSpec]], ModelSpec]


class _NoMachine:
    """Stands for the machine when a TPU is only being planned for."""

    has_tpu_chips = False

    def accelerators(self, settings: Settings, runtime: str) -> Accelerators:
        return Accelerators()


@dataclasses.dataclass(frozen=True)
class _Size:
    """Stands for a vocabulary when a model is only being planned."""

    vocab_size: int


class SpecBuilder:
    """Merges the settings for each call, since gin and the directory may change between calls."""

    def __init__(
        self, directory: ModelDirectory, given: Overrides, vocabulary: Any, search_mesh: MeshSearch
    ) -> None:
        self.given = given
        self._search_mesh = search_mesh
        self._directory = directory
        self._vocabulary = vocabulary
        self._checked = Settings()

    def settings(self, **changes: Any) -> Settings:
        return self._configure(changes).settings

    def _configure(self, changes: dict[str, Any]) -> Configuration:
        saved = self._directory.config()
        return configure(self.given.request(**changes), saved and saved.for_the_model_alone())

    def check(self, **changes: Any) -> None:
        """Refuses settings that no model could run with. It touches no device and no host."""
        settings, machine = self.settings(**changes), UnclaimedMachine(asks_gpus=False)
        # Only a run can count the devices of this machine's TPU for certain.
        if not _is_automatic(settings) and not (settings.tpu and machine.has_tpu_chips):
            make_plan(settings, machine)
        self._checked = settings

    def join_hosts(self) -> None:
        """Waits for the run's other hosts, if it has any, so that one can choose for all."""
        hosts.join(self._checked)

    def change(self, **changes: Any) -> None:
        """Changes arguments for all later calls. A value that is refused changes nothing."""
        self.check(**changes)
        self.given.arguments.update(changes)

    def plan(self, **changes: Any) -> Plan:
        settings = self.settings(**changes)
        if _is_automatic(settings):
            return self.for_planning(None, None, **changes).plan
        plan = make_plan(settings, UnclaimedMachine(asks_gpus=False))
        if _has_the_default_split(settings, plan) and self._configure(changes).describes_a_model:
            return self.for_planning(None, None, **changes).plan
        return plan

    def build(
        self, trained: TrainedModel | None, vocabulary: Any = None, task: Any = None, **changes: Any
    ) -> ModelSpec:
        """Returns a spec to run on this machine. `changes` are as for `Overrides.request`."""
        return self._build(ThisMachine(), trained, vocabulary, task, changes)

    def for_weights_alone(self, trained: TrainedModel, **changes: Any) -> ModelSpec:
        """Returns a spec that will not run, and so claims no device."""
        return self._build(UnclaimedMachine(asks_gpus=False), trained, None, None, changes)

    def for_estimator(
        self, trained: TrainedModel | None, vocabulary: Any, on_one_cpu: bool, lengths: Any = None
    ) -> ModelSpec:
        changes: dict[str, Any] = {"runtime": "estimator", "batch_size": self.plan().batch_size}
        if lengths is not None:
            changes["sequence_length"] = lengths
        if on_one_cpu:
            changes.update(tpu=None, mesh_shape="", mesh_devices=(), fully_sharded=False)
            changes.update(pipeline_stages=1, partition=None, virtual_stages=1, scan_layers=False)
            changes["sequence_parallelism"] = 1
            changes.update(coordinator=None, hosts=None, host_index=None)
            changes["precision"] = self.settings().precision or "float32"
        return self.build(trained, vocabulary, **changes)

    def for_one_program(self, trained: TrainedModel, vocabulary: Any) -> ModelSpec:
        """Returns a spec for the xla runtime with no pipeline, on the topology if one is named."""
        changes = {"runtime": "xla", "pipeline_stages": 1, "partition": None, "virtual_stages": 1}
        return self._for_any_hardware(trained, vocabulary, changes)

    def for_planning(
        self,
        trained: TrainedModel | None,
        vocab_size: int | None,
        objective: str | None = None,
        **changes: Any,
    ) -> ModelSpec:
        """Returns a spec for any named topology, TPU or no TPU. It needs no vocabulary."""
        if objective is not None:
            one_of("objective", objective, ("dpo",))
        if trained and (chosen := self.settings(**changes).keep_layers):
            trained = with_chosen_layers(trained, chosen)
        trained = trained or self._latest()
        vocabulary = None
        has_own = self._vocabulary is not None or (trained is not None and trained.vocabularies)
        if vocab_size is not None and has_own:
            raise UsageError(
                f"vocab_size={vocab_size} stands in for a vocabulary, and there is one. Omit it."
            )
        if not has_own:
            size = vocab_size or (trained and trained.embedding_rows) or _T5_VOCAB_SIZE
            if vocab_size is None and not trained:
                log.info(f"No vocabulary was given, so the plan takes T5's {size:,} tokens.")
            stand_in = _Size(limits.VOCABULARY.whole_number("vocab_size", size))
            vocabulary = Vocabularies(stand_in, stand_in)
        return self._for_any_hardware(trained, vocabulary, changes, objective == "dpo")

    def _for_any_hardware(
        self,
        trained: TrainedModel | None,
        vocabulary: Any,
        changes: dict[str, Any],
        plans_dpo: bool = False,
    ) -> ModelSpec:
        settings = self.settings(**changes)
        machine: Machine = UnclaimedMachine(asks_gpus=True)
        if settings.tpu_topology:
            changes["tpu"], machine = settings.tpu or "local", _NoMachine()
        return self._build(machine, trained, vocabulary, None, changes, plans_dpo)

    def _latest(self) -> TrainedModel | None:
        step = self._directory.latest_step()
        return None if step is None else self._directory.open(step)

    def _build(
        self,
        machine: Machine,
        trained: TrainedModel | None,
        vocabulary: Any,
        task: Any,
        changes: dict[str, Any],
        plans_dpo: bool = False,
    ) -> ModelSpec:
        vocabulary = self._vocabulary if vocabulary is None else vocabulary

        def configured(**more: Any) -> Configuration:
            request = self.given.request(**{**changes, **more})
            return configure(request, trained.config if trained else None)

        def with_changes(**more: Any) -> ModelSpec:
            return make_spec(configured(**more), machine, trained, vocabulary, task, plans_dpo)

        configuration = configured()
        settings = configuration.settings
        if not _is_automatic(settings):
            spec = make_spec(configuration, machine, trained, vocabulary, task, plans_dpo)
            if _has_the_default_split(settings, spec.plan):
                return _with_dividing_model_axis(spec, with_changes)
            return spec
        return self._search_mesh(configuration, with_changes)


def _has_the_default_split(settings: Settings, plan: Plan) -> bool:
    """Whether the mesh has a model axis only because that is the original's default."""
    is_unasked = settings.model_parallelism is None and settings.mesh_shape is None
    return is_unasked and "model" in dict(plan.mesh.axes)


def _with_dividing_model_axis(spec: ModelSpec, with_changes: Callable[..., ModelSpec]) -> ModelSpec:
    """Halves the default `model_parallelism` until it divides the model's dimensions."""
    ways = default = dict(spec.plan.mesh.axes)["model"]
    while ways > 1:
        try:
            trace_weights(spec.network)
            break
        except UsageError:  # An error that is not the split's will be raised again by the run.
            ways //= 2
            spec = with_changes(model_parallelism=ways)
    reason = f"model_parallelism is {ways}, since the usual {default} does not divide the model."
    return spec if ways == default else dataclasses.replace(spec, reason=reason)


def _is_automatic(settings: Settings) -> bool:
    return bool(
        settings.model_parallelism == "auto" and settings.tpu and settings.mesh_shape is None
    )

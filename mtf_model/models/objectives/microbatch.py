"""What a training objective is given, and how its result becomes a step's loss and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.config.bindings import Bindings
from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals, transformer_internals
from mtf_model.layers.chunks import ChunkedLogits
from mtf_model.layers.compiler_hints import Cuts
from mtf_model.layers.loss import token_count, token_weights
from mtf_model.models.freezing import REFERENCE, TEACHER, Freezing
from mtf_model.models.network import Features, Network, decoder_of
from mtf_model.models.shared_prompts import keeping_branches_apart

Edit = Callable[[Features], Features]


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """The model's results for one microbatch. For an ensemble, `ensemble` is a dimension too.

    Attributes:
        logits: Float32 [batch, length, vocab]. The mesh may split `vocab`.
        targets: Token ids, int32 [batch, length].
        nats: Each target token's negative log-likelihood, float32 [batch, length].
        weights: Float32 [batch, length]: 1 for a target token, and 0 for padding or a prompt.
        cross_entropy: This microbatch's share of the default objective, a float32 scalar. It
            follows label smoothing, z-loss and `Layers.loss`, which `nats` does not.
        tokens_in_batch: The sum of `weights` over all of the step's microbatches.
    """

    logits: Any
    targets: Any
    nats: Any
    weights: Any
    cross_entropy: Any
    tokens_in_batch: Any

    def token_mean(self, values: Any) -> Any:
        """Returns this microbatch's share of the batch's mean of a value for each target token."""
        return mtf.reduce_sum(mtf.to_float(values) * self.weights) / self.tokens_in_batch


@dataclasses.dataclass(frozen=True)
class FrozenPass:
    """A frozen model's `logits` and `nats`, as in `ForwardPass`. No gradient flows through them."""

    logits: Any
    nats: Any


class Microbatch:
    """One part of a step's batch. Gradient accumulation sums the objective over the parts.

    Attributes:
        features: Int32 tensors [batch, length] by name: `targets`, and `inputs` for a model that
            reads them apart. In packed rows each also has a `_segmentation` and a `_position`.
        whole: The same features for the whole batch, from which to count a mean's denominator.
        microbatches: The number of parts.
        network: The model's definition.
    """

    def __init__(
        self,
        network: Network,
        features: Features,
        whole: Features,
        microbatches: int,
        cuts: Cuts | None,
        freezing: Freezing,
        teacher: Bindings | None,
    ) -> None:
        self.network, self.features, self.whole = network, features, whole
        self.microbatches = microbatches
        self._cuts, self._freezing, self._teacher = cuts, freezing, teacher
        self._auxiliary_losses: list[Any] = []
        self._logged: dict[str, Any] = {}
        self._was_taught = False

    def forward(self, edit: Edit = dict, dropout: bool = True) -> ForwardPass:
        """Runs the model that is trained. Each call has the same weights, and its own dropout.

        Args:
            edit: Turns `features` into those that this pass reads. It is applied to `whole` too.
            dropout: With False, the layers run as in evaluation, and gradients still flow.
        """
        if self._cuts and self._logged:
            raise UsageError(
                "loss_fn runs the model twice, and pipeline_stages can cut only one forward pass "
                "into stages. Call forward() once, or leave pipeline_stages out."
            )
        network, whole_targets = self.network, edit(self.whole)["targets"]
        model, passes = network.build(self._cuts, whole_targets), []
        stack = decoder_of(model)

        def keep(logits: Any, targets: Any, loss: Any) -> None:
            nats, counts = network.cross_entropy(logits, targets)
            if not self._logged:
                self._logged["cross_entropy"] = mtf.reduce_sum(nats)
                self._logged["target_tokens"] = mtf.reduce_sum(counts)
            weights = token_weights(stack, targets)
            tokens = token_count(stack, whole_targets)
            logits, loss = mtf.to_float(logits), mtf.to_float(loss)
            passes.append(ForwardPass(logits, targets, nats, weights, loss, tokens))

        features, mode = edit(self.features), "train" if dropout else "eval"
        with (
            transformer_internals.diverting_loss(stack, keep),
            self._freezing.applied("", dropout),
            keeping_branches_apart(model, features),
        ):
            _, auxiliary = network.forward(model, features, mode, self.microbatches)
        self._auxiliary_losses.append(mtf.to_float(auxiliary))
        return passes[0]

    def reference(self, edit: Edit = dict) -> FrozenPass:
        """Runs the model as it was when the run began, without dropout."""
        return self._frozen_pass(self.network, REFERENCE, edit)

    def teacher(self, edit: Edit = dict) -> FrozenPass:
        """Runs the model of the setting `teacher`, without dropout."""
        if self._teacher is None:
            raise UsageError("loss_fn runs a teacher, and there is none. Give one as teacher.")
        self._was_taught = True
        return self._frozen_pass(
            dataclasses.replace(self.network, bindings=self._teacher), TEACHER, edit
        )

    def _frozen_pass(self, network: Network, role: str, edit: Edit) -> FrozenPass:
        what = "A teacher" if role == TEACHER else "A reference model, as DPO has,"
        if self._cuts:
            raise UsageError(
                f"{what} needs a forward pass of its own, and pipeline_stages can cut only one "
                "into stages. Leave pipeline_stages out, and split the models with fully_sharded."
            )
        features = edit(self.features)
        with network.bindings.active(), self._freezing.applied(role):
            model = network.build()
            if decoder_of(model).ensemble_dim:
                raise UsageError(f"{what} cannot be an ensemble. Use a single model.")
            with keeping_branches_apart(model, features):
                logits, _ = network.forward(model, features, "score")
        nats, _ = network.cross_entropy(logits, features["targets"])
        return FrozenPass(mtf.to_float(logits), nats)

    def sums(self, objective: "Objective") -> dict[str, Any]:
        """Applies an objective, and returns the scalars to sum over the step's microbatches.

        They are the `objective`, with the layers' auxiliary losses added; the first forward pass's
        `cross_entropy` and `target_tokens`; and `objective/NAME` for each metric of its own.
        """
        result = objective(self)
        shares = dict(result) if isinstance(result, Mapping) else {"objective": result}
        is_scalar = [isinstance(x, mtf.Tensor) and not x.shape.dims for x in shares.values()]
        if "objective" not in shares or not all(is_scalar):
            raise UsageError(
                f"loss_fn returned {result!r}. Return a scalar mtf.Tensor, as token_mean gives, or "
                "a dict of them with the loss under 'objective'."
            )
        if not self._logged:
            raise UsageError("loss_fn never ran the model. Call its argument's forward().")
        if self._teacher is not None and not self._was_taught:
            raise UsageError("loss_fn never ran the teacher. Call teacher(), or give none.")
        total = mtf.add_n([mtf.to_float(shares.pop("objective")), *self._auxiliary_losses])
        if self.network.options[-1].chunked_logits and _reads_whole_logits(total, self.features):
            raise UsageError(
                "Layers.chunked_logits=True keeps no whole logits, and the objective reads them, "
                "as distillation does. Set it to False."
            )
        metrics = {f"objective/{name}": mtf.to_float(share) for name, share in shares.items()}
        return {"objective": total, **self._logged, **metrics}


def _reads_whole_logits(loss: Any, features: Features) -> bool:
    needed = mesh_internals.needed_for([loss.operation], given={*features.values()})
    return any(isinstance(operation, ChunkedLogits) for operation in needed)


# Returns a microbatch's share of the loss as a scalar `mtf.Tensor`, or a dict that has it under
# "objective" beside the shares of metrics to log.
Objective = Callable[[Microbatch], Any]


@dataclasses.dataclass(frozen=True)
class TransformerLosses:
    """The `train_step.Losses` of a transformer that is trained with an objective."""

    objective: Objective
    freezing: Freezing = dataclasses.field(default_factory=Freezing)
    teacher: Bindings | None = None

    def __call__(
        self,
        network: Network,
        features: Features,
        whole: Features,
        microbatches: int,
        cuts: Cuts | None,
    ) -> dict[str, Any]:
        batch = Microbatch(
            network, features, whole, microbatches, cuts, self.freezing, self.teacher
        )
        return batch.sums(self.objective)

"""Knowledge distillation (Hinton et al., 2015), on a teacher's distribution for each token."""

import dataclasses
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.errors import UsageError
from mtf_model.models.network import decoder_of
from mtf_model.models.objectives.microbatch import Microbatch


@dataclasses.dataclass(frozen=True)
class Distillation:
    """The mean over target tokens of (1 - weight) * nats + weight * T^2 * KL(teacher || student).

    Both distributions are softened by the temperature T. Each device sums over its own slice of
    the vocabulary, so neither model's logits are ever gathered.
    """

    temperature: float
    weight: float

    def __call__(self, batch: Microbatch) -> dict[str, Any]:
        if smoothing := decoder_of(batch.network.build()).label_smoothing:
            raise UsageError(
                f"Unitransformer.label_smoothing={smoothing} cannot apply with a teacher, whose "
                "distribution takes its place. Set it to 0."
            )
        student, teacher = batch.forward(), batch.teacher()
        vocab, teachers = student.logits.shape.dims[-1], teacher.logits.shape.dims[-1]
        if vocab != teachers:
            raise UsageError(
                f"The teacher's logits have the dimension {teachers}, and the student's have "
                f"{vocab}. Choose a teacher whose embedding has as many rows as the student's."
            )
        ours, theirs = (
            mtf.log_softmax(each.logits / self.temperature, vocab) for each in (student, teacher)
        )
        divergence = student.token_mean(
            mtf.reduce_sum(mtf.exp(theirs) * (theirs - ours), reduced_dim=vocab)
        )
        hard, soft = student.token_mean(student.nats), divergence * self.temperature**2
        return {
            "objective": hard * (1 - self.weight) + soft * self.weight,
            "teacher_divergence": divergence,
            "teacher_loss": student.token_mean(teacher.nats),
        }

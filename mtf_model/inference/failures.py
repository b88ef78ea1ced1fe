"""Says what to change when inference runs out of memory."""

import contextlib
from collections.abc import Iterator

from mtf_model.errors import UsageError
from mtf_model.plan.plan import Plan
from mtf_model.runtime.memory import is_out_of_memory


@contextlib.contextmanager
def explaining_memory(plan: Plan, beams: int = 1) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"The {plan.platform.upper()} ran out of memory in inference, with sequence_length="
            f"{plan.lengths.as_dict()}{f' and beam_size={beams}' * (beams > 1)}. Give a smaller "
            f"batch_size{', beam_size' * (beams > 1)} or sequence_length, or split the model with "
            "mesh_shape."
        ) from error

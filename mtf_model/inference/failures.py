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
        search = f" and beam_size={beams}" if beams > 1 else ""
        sizes = "batch_size, beam_size" if beams > 1 else "batch_size"
        raise UsageError(
            f"The {plan.platform.upper()} ran out of memory in inference, with sequence_length="
            f"{plan.lengths.as_dict()}{search}. Give a smaller "
            f"{sizes} or sequence_length, or split the model with "
            "mesh_shape."
        ) from error

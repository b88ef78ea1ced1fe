"""Refuses the fields of a config.json that a family does not implement."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError
from mtf_model.vocabulary.tokenizer_settings import DECODING_FIELDS

# These say where a model came from, how to initialize or store it, or what other heads would do.
_IMMATERIAL = re.compile(
    r"_.*|.*_(version|token_id)|unsloth_.*|transformers\.js_config|architectures|model_type"
    r"|(torch_)?dtype|use_bfloat16|torchscript|tokenizer_class|initializer_(range|factor)|init_std"
    r"|use_cache|cache_implementation|gradient_checkpointing|chunk_size_feed_forward|return_dict"
    r"|output_\w+|id2label|label2id|num_labels|problem_type|classif\w*_dropout\w*|summary_\w+"
    r"|task_specific_params|finetuning_task|prefix|is_encoder_decoder"
)


def refuse_others(
    config: Mapping[str, Any],
    known: Collection[str],
    fixed: Mapping[str, Sequence[Any]],
    source: str,
) -> None:
    """Refuses a field that is switched on, unless it is known or can change no result.

    Args:
        config: The fields.
        known: Those that the family reads, or knows not to matter.
        fixed: For each field that is implemented only in part, the values that it may have.
        source: The user's name for the model.
    """
    for name, value in config.items():
        if name in fixed:
            if value not in fixed[name]:
                raise UsageError(
                    f"{source} has {name}={reprlib.repr(value)}, and only "
                    f"{' or '.join(repr(v) for v in fixed[name] if v is not None)} is implemented. "
                    "It would give other results, so choose another model."
                )
        elif value and name not in (*known, *DECODING_FIELDS) and not _IMMATERIAL.fullmatch(name):
            raise UsageError(
                f"{source} has {name}={reprlib.repr(value)}, which is not implemented. Choose "
                "another model. If that field does not change what the model computes, remove it "
                "from config.json in a copy of the folder."
            )

"""Turns LoRA, DPO, GRPO, distillation and chat tuning into a model's losses and end tokens."""

import dataclasses

from mtf_model.checkpoint.pretrained import open_pretrained
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config import selectors
from mtf_model.config.architecture import check_sizes
from mtf_model.config.bindings import Bindings
from mtf_model.config.precedence import Configuration
from mtf_model.config.settings import Settings
from mtf_model.errors import UsageError
from mtf_model.io.storage import PathLike
from mtf_model.models.freezing import Freezing
from mtf_model.models.lora import Lora
from mtf_model.models.network import Network
from mtf_model.models.objectives.cross_entropy import cross_entropy
from mtf_model.models.objectives.distillation import Distillation
from mtf_model.models.objectives.dpo import Dpo
from mtf_model.models.objectives.grpo import Grpo
from mtf_model.models.objectives.microbatch import Objective, TransformerLosses
from mtf_model.models.weights import Weights
from mtf_model.tokenizers.chat_encoding import chat_encoder
from mtf_model.tokenizers.vocabularies import EOS_ID, ModelTraits, Vocabularies

_OF_LORA = [field for field in Settings.__dataclass_fields__ if field.startswith("lora_")]


@dataclasses.dataclass(frozen=True)
class Teacher:
    bindings: Bindings
    weights: Weights


def open_teacher(source: PathLike, student: Network, vocabularies: Vocabularies) -> Teacher:
    """Opens a model to run beside the student, on its mesh and in its precision."""
    model = open_pretrained(source)
    if model.config is None:
        raise UsageError(f"teacher={source!s} has no operative_config.gin. Give its directory.")
    is_only_a_size = not hasattr(vocabularies.targets, "encode")  # As in a plan.
    if model.vocabularies and not (
        is_only_a_size or model.vocabularies.same_tokens_as(vocabularies)
    ):
        raise UsageError(
            f"teacher={source!s} has another vocabulary than the student, so their logits cannot "
            "be compared. Choose a teacher and a student with the same tokenizer."
        )
    configuration = model.configuration()
    check_sizes(configuration.bindings)
    model_type = configuration.settings.model_type or model.model_type
    if model_type != student.model_type:
        raise UsageError(
            f"teacher={source!s} has model_type={model_type!r}, and the student has "
            f"{student.model_type!r}. Choose a teacher of the same type."
        )
    network = dataclasses.replace(student, bindings=configuration.bindings)
    if student.tokens_before_masked_padding and not network.tokens_before_masked_padding:
        raise UsageError(
            f"teacher={source!s} may predict the spare rows of its embedding, which the student "
            "masks. Give the student Layers.mask_padded_vocabulary=False."
        )
    return Teacher(configuration.bindings, model.weights)


def losses_of(
    configuration: Configuration, teacher: Teacher | None, name: str | None
) -> TransformerLosses:
    """Returns the run's objective and frozen weights. `name` is "dpo", "grpo" or None."""
    settings, has_pairs, samples = configuration.settings, name == "dpo", name == "grpo"
    lora = Lora.of(settings)
    freezes = lora or teacher or has_pairs or settings.kl_weight or settings.loss_fn
    for names, applies, needed in (
        (set(_OF_LORA) - {"lora_rank"}, lora, "lora_rank"),
        (["dpo_beta"], has_pairs and not settings.loss_fn, "--objective dpo, with no loss_fn"),
        (["group_size", "prompts_per_step", "sampling"], samples, "--objective grpo"),
        (
            ["kl_weight", "grpo_clip"],
            samples and not settings.loss_fn,
            "--objective grpo, with no loss_fn",
        ),
        (["teacher_temperature", "teacher_weight"], teacher, "a teacher"),
        (["teacher_temperature", "teacher_weight"], not settings.loss_fn, "no loss_fn"),
        (["frozen_dtype"], freezes, "lora_rank, a teacher or --objective dpo"),
    ):
        for unused in () if applies else sorted(configuration.given.intersection(names)):
            raise UsageError(
                f"{unused}={getattr(settings, unused)!r} would have no effect. Give {needed}, or "
                "leave it out."
            )
    objective = settings.loss_fn or _objective(settings, teacher, name)
    freezing = Freezing(lora, settings.frozen_dtype)
    return TransformerLosses(objective, freezing, teacher.bindings if teacher else None)


def _objective(settings: Settings, teacher: Teacher | None, name: str | None) -> Objective:
    if name and teacher:
        raise UsageError(
            f"teacher cannot apply with --objective {name}. Leave out one or the other."
        )
    if name and settings.lora_dropout:
        raise UsageError(
            f"lora_dropout={settings.lora_dropout} cannot apply with --objective {name}, which runs"
            " the model without dropout. Leave it out."
        )
    if teacher:
        return Distillation(settings.teacher_temperature, settings.teacher_weight)
    if name == "grpo":
        temperature = (settings.sampling or {}).get("temperature") or 1.0
        return Grpo(temperature, settings.kl_weight, settings.grpo_clip)
    return Dpo(settings.dpo_beta) if name == "dpo" else cross_entropy


def check_same_adapters(model: TrainedModel | None, lora: Lora | None, may_change: bool) -> None:
    """Refuses to go on with a model's adapters under other settings.

    With `may_change`, a run may add adapters to a model with none, or merge those that it has.
    """
    if not (model and model.unmerged and model.config) or (may_change and lora is None):
        return
    before = Lora.of(model.configuration().settings)
    for name in ("rank", "alpha", "rank_stabilized", "targets", "also_train"):
        had, has = (getattr(each, name, None) for each in (before, lora))
        if had != has:
            raise UsageError(
                f"The adapters of {model.weights.origin} have lora_{name}={had!r}, and this run "
                f"has {has!r}. Leave it out to go on with them. To merge them into the model, "
                "start a new model_dir from it with --lora_rank 0, in `train` or `import`."
            )


def for_chats(
    network: Network, vocabularies: Vocabularies, is_chat_tuned: bool, is_verbatim: bool = False
) -> tuple[Network, Vocabularies]:
    """Returns the network, and the vocabularies with that network's `ModelTraits`.

    A base model stops only at the end of a document, and conversations teach it to end its answers
    with another token. So once it `is_chat_tuned`, that token is among the network's `end_tokens`,
    which a model directory saves and an export takes over.
    """
    options, is_lm = network.options[-1], network.model_type == "lm"
    stops = tuple(options.end_tokens)
    traits = ModelTraits(is_lm, options.attend_to_start, stops, is_chat_tuned, is_verbatim)
    traits = dataclasses.replace(
        traits, start_token=options.start_token, first_token=options.forced_first_token
    )
    vocabularies = dataclasses.replace(vocabularies, model=traits)
    chat = chat_encoder(vocabularies) if is_chat_tuned else None
    if not chat or chat.end_of_turn in (None, EOS_ID, *traits.end_tokens):
        return network, vocabularies
    scope = "decoder" if network.model_type == "bitransformer" else ""
    ends = {(scope, selectors.LAYERS, "end_tokens"): (*traits.end_tokens, chat.end_of_turn)}
    network = dataclasses.replace(network, bindings=network.bindings.overridden_by(Bindings(ends)))
    return for_chats(network, vocabularies, is_chat_tuned, is_verbatim)

"""What a Hugging Face model family must define, and the registry of families."""

import abc
import collections
import dataclasses
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from mtf_model.config import selectors
from mtf_model.config.gin_internals import Key
from mtf_model.errors import UsageError
from mtf_model.io.json_files import Kind
from mtf_model.layers.learning_rate_schedules import DEFAULT_PEAK_RATE
from mtf_model.models.network import Network
from mtf_model.models.weights import Box, Weights, index_of, shape_of, whole_box
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary

# Tensors by name, as safetensors slices: `get_shape()` is free, and indexing reads the values.
Tensors = Mapping[str, Any]
_VOCAB_DIVISOR = 128
# The fields of config.json that change what transformers computes for one of our families, in the
# model or in the masks and caches that all its models share. We ignore unknown fields, as it does.
_CHANGE_RESULTS = (
    *("auto_map", "quantization_config", "pruned_heads", "per_layer_config", "is_decoder"),
    *("add_cross_attention", "scale_attn_by_inverse_layer_idx", "partial_rotary_factor"),
    *("sliding_window", "layer_types", "attention_chunk_size", "kv_sharing_modes"),
    "use_bidirectional_attention",
    # BART's code had these when it ran mBART and Pegasus too.
    *("normalize_before", "add_final_layer_norm", "add_bias_logits"),
)
_Family = TypeVar("_Family", bound=type["Architecture"])
_ATTRIBUTES = ("name", "model_types", "network_type")

# The key is the class's full name, so running a notebook's cell again replaces its family.
_FAMILIES: dict[str, type["Architecture"]] = {}


class InMemory:
    """Gives a float32 array the interface of a safetensors slice."""

    def __init__(self, value: np.ndarray) -> None:
        self._value = value.astype(np.float32)

    def get_shape(self) -> list[int]:
        return list(self._value.shape)

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._value[index]


def as_bindings(values: Mapping[str, Any], preset: str | None = None) -> str:
    """Returns the text of a gin file that binds these values, on top of any preset's.

    A preset's learning rate is for pre-training, so AdamW's own takes its place. That is the rate
    of an exported train step. A run chooses its rate, in `train/defaults.py`.
    """
    if preset:
        values = {"warmup_cosine.peak_rate": DEFAULT_PEAK_RATE, **values}
    lines = [f"{name} = {value!r}\n" for name, value in values.items()]
    return "".join([f"include {preset!r}\n" if preset else "", *lines])


@dataclasses.dataclass(frozen=True)
class Correspondence:
    """A Hugging Face tensor, and the variable that it becomes.

    If several name the same tensor, as with a fused QKV projection, it is split evenly among their
    variables, in order, along the variables' last axis.

    Attributes:
        transposed: Whether the tensor is [out, in], as `torch.nn.Linear`'s is. Ours are [in, out].
        vocabulary_axis: The variable's axis that has a place for each token, if it has one. A
            `tokenizer.json` is renumbered here, and that axis is reordered to match.
        heads: For a vector that the variable holds by head, the sizes of its heads' dimensions.
        interleaved: For a fused tensor, how many times its variables take turns, as GPT-NeoX's
            queries, keys and values do once for each head.
    """

    theirs: str
    ours: str
    transposed: bool = False
    vocabulary_axis: int | None = None
    heads: tuple[int, ...] = ()
    interleaved: int = 1

    def tokens_axis(self, vocabulary: Any) -> int | None:
        """Returns the variable's axis that is in another order than the tensor's, if one is."""
        return self.vocabulary_axis if isinstance(vocabulary, ByteLevelVocabulary) else None

    def our_shape(self, shape: tuple[int, ...], vocabulary: Any, source: str) -> tuple[int, ...]:
        """Returns the variable's shape, given that of its part of the tensor, transposed."""
        if (axis := self.tokens_axis(vocabulary)) is not None:
            if len(shape) <= axis or shape[axis] != len(vocabulary.our_ids):
                raise UsageError(
                    f"{source}'s {self.theirs} does not have the {len(vocabulary.our_ids):,} rows "
                    "of its embedding. Check that its files belong together."
                )
            rows = vocabulary.vocab_size + -vocabulary.vocab_size % _VOCAB_DIVISOR
            return (*shape[:axis], rows, *shape[axis + 1 :])
        size, rest = divmod(shape[-1], math.prod(self.heads))
        # Mesh TensorFlow has no heads dimension of size 1.
        return shape if rest else (*shape[:-1], *(n for n in self.heads if n > 1), size)

    def read(self, tensor: Any, box: Box, first: int, vocabulary: Any) -> np.ndarray:
        """Returns a box of the variable, whose last axis starts at `first` in the tensor's."""

        def stored(box: Box) -> np.ndarray:
            index = index_of((*box[:-1], (box[-1][0] + first, box[-1][1] + first)))
            return tensor[index[::-1]].T if self.transposed else tensor[index]

        if (axis := self.tokens_axis(vocabulary)) is None:
            return np.ascontiguousarray(stored(box))
        # Their table lacks row 0, which is for padding, and the rows after the last token.
        value = np.zeros(shape_of(box), stored(((0, 1),) * len(box)).dtype)
        ours = np.asarray(vocabulary.our_ids) - box[axis][0]
        theirs = np.flatnonzero((ours >= 0) & (ours < value.shape[axis]))
        for run in filter(len, np.split(theirs, np.flatnonzero(np.diff(theirs) > 1) + 1)):
            rows = stored((*box[:axis], (int(run[0]), int(run[-1]) + 1), *box[axis + 1 :]))
            np.moveaxis(value, axis, 0)[ours[run]] = np.moveaxis(rows, axis, 0)
        return value


def layer_norm(theirs: str, scope: str) -> Iterator[Correspondence]:
    """Yields the two tensors of a `torch.nn.LayerNorm`."""
    yield Correspondence(f"{theirs}.weight", f"{scope}/layer_norm/scale")
    yield Correspondence(f"{theirs}.bias", f"{scope}/layer_norm/bias")


def fuse(parts: Sequence[Correspondence], values: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the values of a tensor's variables along their last axis, in the tensor's order."""
    turns = [value.reshape(*value.shape[:-1], parts[0].interleaved, -1) for value in values]
    return np.concatenate(turns, -1).reshape(*values[0].shape[:-1], -1)


def unfuse(parts: Sequence[Correspondence], whole: np.ndarray) -> list[np.ndarray]:
    """Splits the last axis of a tensor among its variables. Undoes `fuse`."""
    turns = whole.reshape(*whole.shape[:-1], parts[0].interleaved, len(parts), -1)
    return [turns[..., place, :].reshape(*whole.shape[:-1], -1) for place in range(len(parts))]


@dataclasses.dataclass(frozen=True)
class ExportedModel:
    """A model that is being exported.

    Attributes:
        network: Its definition, with its gin bindings and its `Layers`.
        transformer: Its `Unitransformer` or `Bitransformer`, to read the layers' settings from.
        shapes: The shape of each variable.
        vocabulary: The vocabulary of both inputs and targets.
        lengths: The sequence lengths that it runs with.
        input_vocabulary: That of the inputs, if it cuts text into the same tokens in another way.
    """

    network: Network
    transformer: Any
    shapes: Mapping[str, tuple[int, ...]]
    vocabulary: Any
    lengths: Lengths
    input_vocabulary: Any = None

    @property
    def max_length(self) -> int:
        """The longest sequence that it is meant for, whether or not it has a table of positions."""
        return int(self.network.bindings.take(selectors.UNITRANSFORMER, "max_length"))


class NotThisFamilyError(Exception):
    """A model that a family cannot hold. The message is a clause, such as "it has no encoder"."""


class Architecture(abc.ABC):
    """A subclass is a model family, and an instance is one model's sizes and options.

    Importing checks that every tensor is accounted for. Exporting checks that the model has exactly
    the variables of `tensors()`, and computes what `as_gin()` describes.

    Attributes:
        name: What messages call the family.
        model_types: The values of `model_type` in its config.json.
        network_type: Its `model_type` here: "bitransformer" or "lm".
        config_fields: The type of each field of config.json that is checked before it is read.
        vocabulary_files: The tokenizer's files, to download. If the first is in the Hub's cache
            with the weights, the Hub is not asked.
    """

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    network_type: ClassVar[str]
    config_fields: ClassVar[Mapping[str, Kind]] = {}
    vocabulary_files: ClassVar[tuple[str, ...]] = ()

    # Both directions.

    @abc.abstractmethod
    def as_gin(self) -> str:
        """Returns the gin bindings that turn Mesh TensorFlow's defaults into this model."""

    @abc.abstractmethod
    def tensors(self) -> Iterable[Correspondence]:
        """Yields a correspondence for each of the model's variables."""

    # Importing. `source` is the user's name for the model, for messages.

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        """Returns whether a config.json, not yet checked, is of this family."""
        return config.get("model_type") in cls.model_types

    @classmethod
    @abc.abstractmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        """Reads a config.json. Raises a `UsageError` for an option that is not implemented."""

    @abc.abstractmethod
    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        """Returns the folder's vocabulary, `Vocabularies` for two, or None if it has none."""

    def with_vocabulary(self, vocabulary: Any) -> Self:
        """Returns the model with whatever its tokenizer decides, such as its start token."""
        return self

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        """Renames a file's tensors as `tensors()` has them, and drops those that nothing reads."""
        return tensors

    def normalize_adapter(self, tensors: Tensors) -> Tensors:
        """Renames a PEFT adapter's tensors to follow `peft_name`, and drops any that are unread."""
        return tensors

    def copies(self) -> Mapping[str, str]:
        """Maps each tensor that a file may hold twice to the one that it must equal."""
        return {}

    def to_variables(self, tensors: Tensors, vocabulary: Any, source: str) -> Weights:
        """Returns the tensors as variables, of which only the slices asked for are read."""
        shapes, places = {}, {}
        for parts in self._parts().values():
            for place, part in enumerate(parts):
                shape = tensors[part.theirs].get_shape()
                *leading, last = shape[::-1] if part.transposed else shape
                width = last // len(parts)
                shapes[part.ours] = part.our_shape((*leading, width), vocabulary, source)
                places[part.ours] = (parts, place, (*leading, last))
                if last % (len(parts) * part.interleaved):
                    raise UsageError(
                        f"{source}'s {part.theirs} has the shape {shape}, which does not split "
                        "as its config says. Check that its files belong together."
                    )

        def read_box(name: str, box: Box) -> np.ndarray:
            parts, place, fused_shape = places[name]
            part, first = parts[place], place * fused_shape[-1] // len(parts)
            if not part.heads and part.interleaved == 1:
                return part.read(tensors[part.theirs], box, first, vocabulary)
            whole = part.read(tensors[part.theirs], whole_box(fused_shape), 0, vocabulary)
            return unfuse(parts, whole)[place].reshape(shapes[name])[index_of(box)]

        return Weights(
            source,
            shapes,
            lambda name: read_box(name, whole_box(shapes[name])),
            read_parts=lambda wanted: ((part, read_box(*part)) for part in wanted),
        )

    # Exporting.

    @classmethod
    @abc.abstractmethod
    def from_model(cls, model: ExportedModel) -> Self:
        """Reads a model's sizes and options. Raises a `NotThisFamilyError` if it cannot be one."""

    @abc.abstractmethod
    def as_config(self) -> dict[str, Any]:
        """Returns config.json."""

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        """Returns every file but the weights, by name: text, bytes, or a dict to write as JSON."""
        return {"config.json": self.as_config()}

    def canonical_name(self, variable: str) -> str:
        """Returns the name in `tensors()` for a variable that older checkpoints name otherwise."""
        return variable

    def exported_name(self, tensor: str) -> str:
        """Returns what transformers calls a tensor of `tensors()`. Undoes `normalize_tensors`."""
        return tensor

    def peft_name(self, tensor: str) -> str:
        """Returns a tensor's name in a loaded model, which transformers may save under another."""
        return self.exported_name(tensor)

    def tolerates(self, key: Key, network: Network) -> bool:
        """Returns whether a binding may differ from `as_gin()`'s and still compute the same."""
        return False

    def to_tensors(
        self, read: Callable[[str], np.ndarray], vocabulary: Any
    ) -> dict[str, np.ndarray]:
        """Returns the variables, which `read` gives by name, as tensors. Undoes `to_variables`."""

        def as_theirs(part: Correspondence) -> np.ndarray:
            value = read(part.ours)
            if (axis := part.tokens_axis(vocabulary)) is not None:
                return value.take(vocabulary.our_ids, axis)
            return value.ravel() if part.heads else value

        tensors = {}
        for name, parts in self._parts().items():
            whole = fuse(parts, list(map(as_theirs, parts)))
            whole = whole.T if parts[0].transposed else whole
            tensors[self.exported_name(name)] = np.ascontiguousarray(whole)
        return tensors

    def _parts(self) -> dict[str, list[Correspondence]]:
        parts = collections.defaultdict(list)
        for correspondence in self.tensors():
            parts[correspondence.theirs].append(correspondence)
        return parts


def register(family: _Family) -> _Family:
    """Adds a family to the registry. It is a class decorator."""
    if not (inspect.isclass(family) and issubclass(family, Architecture)):
        raise UsageError(f"register was given {family!r}. Give a subclass of Architecture.")
    lacking = [name for name in _ATTRIBUTES if not hasattr(family, name)]
    if lacking := [*lacking, *sorted(family.__abstractmethods__)]:
        raise UsageError(f"The family {family.__name__} lacks {', '.join(lacking)}. Define them.")
    _FAMILIES[f"{family.__module__}.{family.__qualname__}"] = family
    return family


def families() -> list[type[Architecture]]:
    """Returns the families in the order that they were registered, which has ours first."""
    return list(_FAMILIES.values())


def family_of(config: Mapping[str, Any]) -> type[Architecture] | None:
    """Returns the last family that recognizes a config.json, so a subclass precedes its base."""
    return next((family for family in reversed(families()) if family.recognizes(config)), None)


def refuse_unimplemented(
    config: Mapping[str, Any],
    fixed: Mapping[str, Sequence[Any]],
    source: str,
    implemented: Collection[str] = (),
) -> None:
    """Refuses a field that would change the model's results, and that is not implemented.

    Args:
        config: The fields.
        fixed: For each field that is implemented only in part, the values that it may have.
        source: The user's name for the model.
        implemented: The fields of `_CHANGE_RESULTS` that this family implements.
    """
    for name, value in config.items():
        if name in fixed:
            if value not in fixed[name]:
                raise UsageError(
                    f"{source} has {name}={reprlib.repr(value)}, and only "
                    f"{' or '.join(repr(v) for v in fixed[name] if v is not None)} is implemented. "
                    "It would give other results, so choose another model."
                )
        elif value and name.rpartition(".")[2] in _CHANGE_RESULTS and name not in implemented:
            raise UsageError(
                f"{source} has {name}={reprlib.repr(value)}, which is not implemented. It would "
                "give other results, so choose another model."
            )

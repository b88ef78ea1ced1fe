"""Reads and writes a model directory. docs/model-directory.md gives its format."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mtf_model.checkpoint import bundle, layout, metrics_file, shards, vocabulary_files
from mtf_model.checkpoint.history import History, history_at
from mtf_model.checkpoint.layout import CONFIG, MANIFEST, POINTER
from mtf_model.checkpoint.steps import (
    SavedSteps,
    check_format,
    check_vocabularies,
    has_chosen_lengths,
)
from mtf_model.checkpoint.steps import is_one_step as is_one_step
from mtf_model.checkpoint.steps import is_open_ended as is_open_ended
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.precedence import SavedConfig
from mtf_model.errors import UsageError
from mtf_model.io import cache, json_files, path_guards, storage
from mtf_model.io.messages import log
from mtf_model.io.text import read_text
from mtf_model.models import adapters
from mtf_model.models.weights import Weights
from mtf_model.tokenizers.byte_level import TOKENIZER_FILE
from mtf_model.tokenizers.vocabularies import SENTENCEPIECE_FILE, Vocabularies, read_sentencepiece

# The prefix of the bundle that holds a run's frozen weights, which its checkpoints leave out.
FROZEN = "frozen.ckpt"
# The format that this version writes. It reads all earlier ones.
FORMAT = 3
_WRITTEN_BY_A_RUN = (
    "model.ckpt-",
    FROZEN,
    "metrics.jsonl",
    "trainer-",
    POINTER,
    CONFIG,
    MANIFEST,
    layout.TEMPLATES,
    SENTENCEPIECE_FILE,
    TOKENIZER_FILE,
)
# A config that is truncated at a line's end is still valid gin, so its last line marks it as whole.
_CONFIG_START = "# Written by mtf_model. Keep the last line, which shows that the file is whole.\n"
_CONFIG_END = "# End of the config."


class ModelDirectory(SavedSteps):
    """Reads and writes one directory. Nothing is created until something is saved."""

    def open(self, step: int, pretrained: bool = False) -> TrainedModel:
        return self.open_prefix(self.prefix(step), pretrained)

    def open_prefix(
        self, prefix: str, pretrained: bool = False, verifier: tuple[int, int] | None = None
    ) -> TrainedModel:
        """Opens a checkpoint of any name, with this directory's config and vocabulary.

        Args:
            prefix: The checkpoint's path, without `.index`.
            pretrained: Leaves out the settings that were only for the directory's own run.
            verifier: A host's index and the number of hosts. That host's share of the checksums
                is then verified at once.
        """
        manifest = self._manifest()
        checkpoint = read_with_frozen(prefix)
        if verifier:
            checkpoint.verify(*verifier)
        saved, config = checkpoint.weights, self.config(pretrained)
        unmerged = saved if adapters.adapted_in(saved) else None
        model = TrainedModel(adapters.merged(saved), checkpoint.step, config, None, unmerged)
        vocabularies = None
        if "vocabulary" in manifest:
            vocabularies = vocabulary_files.load_vocabularies(self.path, manifest["vocabulary"])
        elif storage.exists(path := self._to_read(SENTENCEPIECE_FILE)):
            found = read_sentencepiece(path, model.embedding_rows)
            vocabularies = Vocabularies(found, found)
        history = History()
        with contextlib.suppress(UsageError):  # The weights are of use without their record.
            history = history_at(self, checkpoint.step)
        model = dataclasses.replace(model, vocabularies=vocabularies, history=history)
        if pretrained and config and self._has_chosen_lengths():
            model = model.without_lengths()
        return model.with_untrained_tokens() if history.has_untrained_tokens else model

    def _has_chosen_lengths(self) -> bool:
        """Whether the config's lengths were chosen for the data of the last run, which wrote it."""
        with contextlib.suppress(UsageError):  # The weights are of use without their record.
            if (latest := self.latest_step()) is not None:
                return has_chosen_lengths(self.record(latest))
        return False

    def contents(self, step: int) -> list[str | None]:
        """Returns a hash of each file that `open` reads. The index identifies the weights."""
        names = (CONFIG, MANIFEST, SENTENCEPIECE_FILE, TOKENIZER_FILE)
        paths = map(self._to_read, (f"model.ckpt-{step}.index", *names))
        return [cache.file_digest(path) if storage.exists(path) else None for path in paths]

    def config(self, pretrained: bool = False) -> SavedConfig | None:
        if not storage.exists(path := self._to_read(CONFIG)):
            return None
        text = read_text(path)
        if text.startswith(_CONFIG_START) and _CONFIG_END not in text:
            raise UsageError(
                f"{path} is cut short: it lacks its last line, {_CONFIG_END!r}. Restore it from a "
                "copy, or remove it and describe the model with --gin_file."
            )
        return SavedConfig(text, path, pretrained)

    def check_writable(self) -> None:
        """Refuses a directory that could not be saved to, without creating it."""
        if obstacle := storage.obstacle_to_writing(self.path):
            raise UsageError(
                f"model_dir={self.path!r} cannot be written: {obstacle}. Choose another "
                "model_dir. To go on from a model that is there, give it as the pretrained one."
            )
        for path in layout.files_in(self.path):
            path_guards.refuse_links(
                path, "give this model as the pretrained one of a new model_dir"
            )
            path_guards.to_read(self.path, os.path.basename(path))
        self.check_folders()
        if foreign := self._foreign_files():
            raise UsageError(
                f"model_dir={self.path!r} has files that no run of this program wrote, and that a "
                f"run would replace: {', '.join(foreign)}. Choose another model_dir, or move them."
            )

    def _foreign_files(self) -> list[str]:
        """Returns the names of other tools' files that have the names of ours."""
        if storage.exists(self.file(MANIFEST)):
            return []
        # A run that was killed before its first save leaves a log, and t5 leaves no manifest.
        has_steps = bool(self.steps())
        is_ours: dict[str, Callable[[bytes], bool]] = {
            POINTER: lambda _: has_steps or self.named_step() is not None,
            CONFIG: lambda text: has_steps or text.startswith(_CONFIG_START.encode()),
        }
        for path in (metrics_file.FILE, *metrics_file.segments_in(self.path)):
            is_ours[os.path.basename(path)] = metrics_file.is_a_training_log
        paths = {name: self.file(name) for name in is_ours if storage.exists(self.file(name))}
        return [
            name
            for name, path in paths.items()
            if storage.is_directory(path) or not is_ours[name](storage.read_bytes(path))
        ]

    def check_folders(self) -> None:
        """Refuses links in the folders that a run or an Estimator would write in."""
        for path in layout.folders_in(self.path):
            path_guards.refuse_links(path, "choose another model_dir")

    def describe(self, operative_config: str, vocabularies: Vocabularies) -> None:
        """Writes the operative config, the vocabularies and the manifest."""
        saved = vocabulary_files.save_vocabularies(self.path, vocabularies)
        storage.write(self.file(CONFIG), f"{_CONFIG_START}{operative_config}\n{_CONFIG_END}\n")
        self._write_json(self.file(MANIFEST), {"format": FORMAT, "vocabulary": saved})

    def describe_as_list(self) -> None:
        """Writes the manifest of a `PipelineModel`, which has no vocabulary or gin config."""
        self._write_json(self.file(MANIFEST), {"format": FORMAT})

    def save(self, step: int, weights: Weights, dtype: str, record: Mapping[str, Any]) -> None:
        """Writes a checkpoint from one host. It becomes the latest only once it is whole."""
        try:
            groups = [shards.whole(weights)]
            written = shards.write_shards(self.prefix(step), groups, weights.shapes, dtype, step)
            self.commit(step, written, record)
        except BaseException:
            self.abandon(step)
            raise

    def commit(
        self,
        step: int,
        written: Sequence[str],
        record: Mapping[str, Any],
        leaving: Iterable[int] = (),
    ) -> None:
        """Joins the shards that the hosts have `written`, and makes that step the latest.

        `leaving` are the steps that are about to be removed, which the pointer need not list.
        """
        self.save_record(step, record)
        shards.join_shards(self.prefix(step), written)
        self._point_to(step, leaving)

    def abandon(self, step: int) -> None:
        """Clears away a failed save. What cannot be removed now is left to the next run."""
        shards.remove_unfinished(self.prefix(step))
        with contextlib.suppress(OSError):
            if step not in self.steps():
                self.remove(step)

    def save_record(self, step: int, record: Mapping[str, Any]) -> None:
        """Writes what `record` returns, and leaves the step's weights as they are."""
        self._write_json(f"{self.prefix(step)}.json", record)

    def remove_steps(self, steps: Iterable[int], latest: int) -> None:
        """Removes some checkpoints, and takes them out of the `checkpoint` file."""
        for step in steps:
            self.remove(step)
        self._point_to(latest)

    def remove(self, step: int) -> None:
        bundle.remove_bundle(self.prefix(step))
        storage.remove(f"{self.prefix(step)}.json")

    def tidy(self, latest: int, damaged: Iterable[int]) -> None:
        """Moves damaged checkpoints into `damaged/`, and removes what unfinished saves left."""
        self.check_writable()
        for step in damaged:
            folder = self.file(f"damaged/{step}-{time.strftime('%Y%m%d-%H%M%S')}")
            storage.make_directory(folder)
            for path in [*bundle.files_of(self.prefix(step)), f"{self.prefix(step)}.json"]:
                if storage.exists(path):
                    storage.rename(path, os.path.join(folder, os.path.basename(path)))
            log.warning(f"The damaged checkpoint of step {step} is now in {folder}.")
        steps = self.steps()
        # An Estimator would open whatever path the pointer holds, in this directory or not.
        if latest in steps:
            self._point_to(latest)
        else:
            storage.remove(self.file(POINTER))
        for name in storage.names_in(self.path):
            part = re.fullmatch(r"model\.ckpt-(\d+)\.(json|data-.*)", name)
            is_orphan = part and int(part[1]) > latest and int(part[1]) not in steps
            if is_orphan or (
                name.startswith(_WRITTEN_BY_A_RUN) and storage.TEMPORARY_SUFFIX in name
            ):
                storage.remove(self.file(name))

    def _point_to(self, step: int, leaving: Iterable[int] = ()) -> None:
        listed = sorted({saved for saved in self.steps() if saved <= step}.difference(leaving))
        lines = [f'model_checkpoint_path: "model.ckpt-{step}"\n']
        lines += [f'all_model_checkpoint_paths: "model.ckpt-{saved}"\n' for saved in listed]
        path, content = self.file(POINTER), "".join(lines).encode()
        # A bucket takes one write a second to an object, so an unchanged file is not rewritten.
        if not storage.exists(path) or storage.read_bytes(path) != content:
            storage.write(path, content)

    def _manifest(self) -> dict[str, Any]:
        return self._read_json(MANIFEST, self._check_manifest)

    def _check_manifest(self, manifest: Mapping[str, Any]) -> None:
        check_format(manifest)
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{self.path} has format {manifest['format']}, from a newer mtf_model. This "
                f"one reads formats up to {FORMAT}: upgrade it."
            )
        check_vocabularies(manifest)

    def _write_json(self, path: str, content: Mapping[str, Any]) -> None:
        storage.write(path, json_files.dumps(content, indent=2) + "\n")


def read_frozen(directory: str) -> Weights | None:
    """Opens a directory's frozen weights, if it has any."""
    prefix = os.path.join(directory, FROZEN)
    try:
        return bundle.read_bundle(prefix).weights if storage.exists(f"{prefix}.index") else None
    except bundle.DamagedCheckpointError as error:
        # Every step needs these, so a run must not set checkpoints aside to try an earlier one.
        raise UsageError(str(error).replace(", or choose another step", "")) from None


def write_frozen(directory: str, weights: Weights | None, dtype: str) -> None:
    """Writes the frozen weights. Given None, removes any left by a run that saved no step."""
    prefix = os.path.join(directory, FROZEN)
    if weights is None:
        bundle.remove_bundle(prefix)
    else:
        storage.make_directory(directory)
        shards.write_bundle(prefix, weights, 0, dtype)


def read_with_frozen(prefix: str) -> bundle.Checkpoint:
    """Opens a checkpoint. If it has adapters and not their base, that comes from beside it."""
    checkpoint = bundle.read_bundle(prefix)
    own, directory = checkpoint.weights, os.path.dirname(prefix)
    if all(matrix in own.shapes for matrix in adapters.adapted_in(own)):
        return checkpoint
    if (frozen := read_frozen(directory)) is None:
        raise UsageError(
            f"{prefix} holds LoRA adapters, and their base model, {os.path.join(directory, FROZEN)}"
            ".index with its data files, is missing. Copy the whole directory."
        )
    return dataclasses.replace(checkpoint, weights=adapters.laid_over(own, frozen))

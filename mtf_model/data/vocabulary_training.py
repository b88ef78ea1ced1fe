"""Trains a SentencePiece model with T5's special ids, byte fallback and extra ids."""

import io
import re
from collections.abc import Iterator

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from mtf_model import limits
from mtf_model.data.files.examples import Files, read_examples
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.table import Notice
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.messages import log
from mtf_model.io.text import MAX_RECORD_CHARACTERS, check_writable
from mtf_model.tokenizers.plain import add_extra_ids

# The trainer holds its sentences in memory, so a larger file is sampled.
_MAX_SENTENCES = 2_000_000


def train_vocabulary(
    files: Files, options: ReadOptions, size: int, extra_ids: int, path: str
) -> None:
    """Writes a model of at most `size` pieces, and then `extra_ids` more for span corruption."""
    limits.VOCABULARY.whole_number("vocab_size", size)
    limits.VOCABULARY.whole_number("extra_ids", extra_ids, minimum=0)
    if storage.exists(path):
        raise UsageError(f"{path} exists, and a model may depend on it. Choose another file.")
    check_writable(path)

    def sentences(notices: list[Notice] | None) -> Iterator[str]:
        for example in read_examples(files, options, notices):
            yield from filter(None, (example.inputs, *example.targets))

    # The trainer would swallow a reading error, so the files are read through once first.
    count = sum(1 for _ in sentences(None))
    trained = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences([]),
            model_writer=trained,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            max_sentence_length=4 * MAX_RECORD_CHARACTERS,
            input_sentence_size=_MAX_SENTENCES,
            minloglevel=2,
        )
    except RuntimeError as error:
        needed = re.search(r"\d+ vs (\d+)", str(error))
        advice = f"It needs at least {needed[1]} for the bytes and characters." if needed else error
        raise UsageError(f"No vocabulary of vocab_size={size} can be made. {advice}") from None

    model = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    pieces = len(model.pieces)
    add_extra_ids(model, extra_ids)
    storage.write(path, model.SerializeToString())
    if pieces < size:
        log.warning(f"The text has only enough variety for {pieces:,} pieces, and not {size:,}.")
    log.info(f"Wrote {path}: {pieces:,} pieces and {extra_ids} extra ids, from {count:,} texts.")

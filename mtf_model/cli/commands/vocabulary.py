"""Train a SentencePiece vocabulary."""

from argparse import ArgumentParser, Namespace

from mtf_model.cli import (
    data_flags,
)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="FILE", help=data_flags.DATA_HELP)
    data_flags.add_reading(parser, has_model=False)
    add("--output_file", required=True, metavar="FILE", help="Such as spiece.model")
    add("--vocab_size", type=int, default=32000, metavar="N", help="Default: 32000")
    add("--extra_ids", type=int, default=100, metavar="N", help="For span corruption. Default: 100")


def run(flags: Namespace) -> None:
    from mtf_model.data.vocabulary_training import train_vocabulary

    reading = data_flags.reading_of(flags)
    train_vocabulary(flags.data, reading, flags.vocab_size, flags.extra_ids, flags.output_file)

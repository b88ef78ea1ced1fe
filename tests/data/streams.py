"""A task's training examples and batches, with no model."""

from mtf_model.data.shaping import Shaper
from mtf_model.data.sources import open_source
from mtf_model.data.stream import Stream
from mtf_model.data.tasks import TaskReader, find_task
from mtf_model.plan.batch import Lengths
from mtf_model.vocabulary.tokenizing import Tokenizer
from mtf_model.vocabulary.vocabularies import open_vocabulary


def source_of(task, vocabulary="bytes", seed=0):
    tokenizer = Tokenizer(open_vocabulary(vocabulary))
    reader = TaskReader(None, Lengths(8, 8), "bitransformer", tokenizer)
    return open_source(find_task(task), "train", reader, seed, shuffle=True)


def stream_of(task, model_type="bitransformer", lengths=(16, 8), rows=2, pack=True):
    return Stream(source_of(task), Shaper(model_type, Lengths(*lengths)), (rows,), pack)


def texts(examples):
    """Returns examples that were tokenized as bytes, each as a tuple of its sides' texts."""
    return [tuple(bytes((ids[:-1] - 3).tolist()).decode() for ids in e.values()) for e in examples]

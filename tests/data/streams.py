"""A task's training examples and batches, with no model."""

import concurrent.futures
import contextlib
import itertools
import threading

from processes import PATIENCE

from mtf_model.data.crew import Crew
from mtf_model.data.shaping import Shaper
from mtf_model.data.sources import open_source
from mtf_model.data.stream import Stream
from mtf_model.data.tasks import TaskReader, find_task
from mtf_model.plan.batch import Lengths
from mtf_model.vocabulary.tokenizing import Tokenizer
from mtf_model.vocabulary.vocabularies import open_vocabulary


def source_of(task, vocabulary="bytes", seed=0, crew=None):
    tokenizer = Tokenizer(open_vocabulary(vocabulary))
    reader = TaskReader(None, Lengths(8, 8), "bitransformer", tokenizer)
    return open_source(find_task(task), "train", reader, seed, True, crew)


def stream_of(task, model_type="bitransformer", lengths=(16, 8), rows=2, pack=True):
    return Stream(source_of(task), Shaper(model_type, Lengths(*lengths)), (rows,), pack)


class _ThreadCrew(Crew):
    """One of several hosts, each of which is a thread of this process."""

    def __init__(self, index, count, posts):
        super().__init__()
        self.index, self.count, self._posts = index, count, posts

    def each(self, topic, value):
        return self.channel(topic)(value)

    def channel(self, name):
        numbers = itertools.count()

        def exchange(message):
            number = next(numbers)
            keys = [(name, number, host) for host in range(self.count)]
            self._posts[keys[self.index]] = message
            while not all(key in self._posts for key in keys):
                self.check()
                threading.Event().wait(0.005)
            return [self._posts[key] for key in keys]

        return exchange


def on_threads(count, work):
    """Calls `work` with the crew of each of so many hosts, and returns its results or errors."""
    posts = {}
    with contextlib.ExitStack() as stack:
        crews = [_ThreadCrew(host, count, posts) for host in range(count)]
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(count))
        for crew in crews:
            stack.callback(crew.close)
        runs = [threads.submit(work, crew) for crew in crews]
        return [run.exception(PATIENCE) or run.result() for run in runs]


def texts(examples):
    """Returns examples that were tokenized as bytes, each as a tuple of its sides' texts."""
    return [tuple(bytes((ids[:-1] - 3).tolist()).decode() for ids in e.values()) for e in examples]

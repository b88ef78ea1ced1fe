"""What is worked out from examples' sizes alone equals what shaping and packing them gives."""

import itertools

import numpy as np
import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import stream_of

from mtf_model.data import stream as streaming
from mtf_model.data.packing import FeatureConverter
from mtf_model.data.stream import Position
from mtf_model.parallel.batch import Lengths

SIZES = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 6)), min_size=1, max_size=40)
TYPES = st.sampled_from(["bitransformer", "lm", "delimited_lm", "aligned"])


def settings_of(folder, name, sizes):
    rows = [("i" * inputs, "t" * targets) for inputs, targets in sizes]
    return {"train": toy.write_csv(folder / f"{name}.csv", rows)}


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(SIZES, min_size=1, max_size=2), TYPES, st.booleans(), st.data())
def test_epochs_end_at_the_first_batch_that_completes_them(
    tmp_path_factory, sources, model_type, pack, drawn
):
    folder = tmp_path_factory.mktemp("sizes")
    mixture = {
        f"s{n}": {**settings_of(folder, n, sizes), "rate": n + 1} for n, sizes in enumerate(sources)
    }
    lengths = drawn.draw(st.sampled_from([(4, 2), (10, 5), (300, 40)]))
    stream = stream_of(mixture, model_type, lengths, drawn.draw(st.integers(1, 2)), pack)
    epochs = drawn.draw(st.sampled_from([0.3, 1, 2.5, 7]))
    wanted = epochs * sum(map(len, sources))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "WINDOW", 16)
        patch.setattr(streaming, "_WINDOWS_AT_ONCE", 3)
        places = itertools.chain([Position()], (b.after for b in stream.batches(Position())))
        unfinished = list(itertools.takewhile(lambda at: at.examples < wanted, places))
        for done in (0, drawn.draw(st.integers(0, len(unfinished) - 1))):
            assert stream.steps_in(epochs, unfinished[done]) == len(unfinished) - done


@pytest.mark.parametrize("model_type", ["bitransformer", "lm", "aligned"])
def test_the_survey_counts_the_cuts_that_shaping_makes(model_type, tmp_path, notices):
    sizes = list(itertools.product(range(1, 9), range(1, 7)))
    stream = stream_of({"a": settings_of(tmp_path, "a", sizes)}, model_type, (6, 5))
    notices.clear()
    stream.source.survey(stream.converter)
    converter = FeatureConverter(model_type, stream.converter.lengths)
    for example in stream.source.epoch(0):
        converter.shape(example)
    converter.report_cuts(str(tmp_path / "a.csv"))
    surveyed, shaped = notices
    assert surveyed == shaped


@pytest.mark.parametrize("context", [None, 7])
@pytest.mark.parametrize("model_type", ["bitransformer", "lm", "aligned"])
def test_sizes_alone_tell_how_long_each_converted_example_is(model_type, context):
    converter = FeatureConverter(model_type, Lengths(6, 5, context))
    sizes = np.array(list(itertools.product(range(1, 9), range(1, 9))))
    for (inputs, targets), expected in zip(sizes, converter.shaped_sizes(sizes), strict=True):
        example = {"inputs": np.arange(inputs, 0, -1), "targets": np.arange(targets, 0, -1)}
        assert list(map(len, converter.shape(example).values())) == expected.tolist()

"""`eval` with `checkpoint_steps=None`, which evaluates each checkpoint as it appears."""

import shutil
import threading

import numpy as np
import pytest
import seqio
import toy

from mtf_model import MtfModel


def test_eval_keeps_watching_and_can_score(copy_of_trained, untrained, data):
    seen = []

    def mean_score(targets, predictions):
        seen.append(np.mean(predictions))
        if len(seen) == 2:
            raise KeyboardInterrupt
        for path in untrained.glob("model.ckpt-0.*"):
            shutil.copy(path, copy_of_trained)
        pointer = 'model_checkpoint_path: "model.ckpt-0"'
        threading.Timer(0.1, (copy_of_trained / "checkpoint").write_text, [pointer]).start()
        return {}

    task = toy.mtf_model.register_task(
        "watched", validation=data / "test.csv", vocabulary=data / "words.model"
    )
    plain = seqio.Task(
        "watched", task.source, task.output_features, task.preprocessors, metric_fns=[mean_score]
    )
    with pytest.raises(KeyboardInterrupt):
        MtfModel(copy_of_trained, batch_size=24).eval(plain, None, eval_with_score=True)
    assert seen[1] < seen[0] - 5 < 0

"""The `TPUEstimator` that users get, against Mesh TensorFlow's own."""

import gin
import mesh_tensorflow as mtf
import numpy as np
import pytest
import seqio
import tensorflow.compat.v1 as tf
import toy
from mesh_tensorflow.transformer import dataset as mtf_dataset
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model import MtfModel


def batches(data, pack, rows=4):
    vocabulary = seqio.SentencePieceVocabulary(str(data / "words.model"))

    def input_fn(params):
        texts = tf.data.Dataset.from_tensor_slices({"inputs": toy.INPUTS, "targets": toy.TARGETS})
        ids = texts.map(
            lambda row: {k: tf.concat([vocabulary.encode_tf(v), [1]], 0) for k, v in row.items()}
        )
        shaped = mtf_dataset.pack_or_pad(ids, toy.LENGTHS, pack=pack)
        return shaped.repeat(None if pack else 1).batch(rows, drop_remainder=True)

    return vocabulary, input_fn


@pytest.mark.parametrize("model_type", ["bitransformer", toy.long("delimited_lm")])
def test_training_matches_mesh_tensorflows_own_estimator(model_type, data, tmp_path):
    """SGD at a constant rate, since the original reads the step in a race with its increment."""
    toy.model(tmp_path / "start", data, model_type=model_type).train("toy", 0)
    start = str(tmp_path / "start" / "model.ckpt-0")
    vocabulary, input_fn = batches(data, pack=True)
    options = {"optimizer": mtf.optimize.SgdOptimizer, "learning_rate_schedule": 0.5}
    ours = MtfModel(tmp_path / "ours", batch_size=4, **options).estimator(vocabulary, start)
    assert type(ours) is tf.estimator.tpu.TPUEstimator
    ours.train(input_fn, max_steps=3)

    gin.parse_config_file(str(tmp_path / "start" / "operative_config.gin"))
    gin.bind_parameter("utils.get_variable_dtype.master_dtype", "float32")
    unused = (
        "keep_checkpoint_max",
        "predict_fn",
        "variable_filter",
        "ensemble_inputs",
        "tpu_job_name",
        "cluster",
    )
    mtf_utils.get_estimator(
        *(model_type, vocabulary, mtf.Shape([]), "", str(tmp_path / "theirs"), 4, toy.LENGTHS),
        autostack=True,
        save_checkpoints_steps=100,
        use_tpu=False,
        iterations_per_loop=1,
        init_checkpoint=start,
        **options,
        **dict.fromkeys(unused),
    ).train(input_fn, max_steps=3)
    toy.assert_close(toy.weights(tmp_path / "ours", 3), toy.weights(tmp_path / "theirs", 3), 1e-5)


def test_no_weight_can_be_read_after_its_update(data, tmp_path):
    """TensorFlow orders only what depends, so any other read races with the update under load."""
    estimator = toy.model(tmp_path, data, model_type="lm", **toy.SGD).estimator()
    graphs = []

    class Looking(tf.train.SessionRunHook):
        def before_run(self, context):
            graphs.append(context.original_args.fetches[0])

    estimator.train(batches(data, pack=True, rows=8)[1], hooks=[Looking()], steps=1)

    def needed_for(operation):
        found, pending = set(), [operation]
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += [*(tensor.op for tensor in each.inputs), *each.control_inputs]
        return found

    step = needed_for(graphs[0])
    updates = [n for n in step if n.type == "AssignVariableOp" and "block_" in n.inputs[0].name]
    assert updates
    for update in updates:
        readers = step.intersection(update.inputs[0].consumers()) - needed_for(update)
        assert all(update in needed_for(reader) for reader in readers), readers


def test_it_trains_from_scratch_on_the_default_schedule(untrained, data, tmp_path):
    model = toy.model(
        tmp_path, data, iterations_per_loop=7, keep_checkpoint_max=2, tpu_job_name="job"
    )
    estimator = model.estimator()
    config = estimator.config
    assert (config.tpu_config.iterations_per_loop, config.tpu_config.tpu_job_name) == (7, "job")
    estimator.train(batches(data, pack=True)[1], steps=20)
    assert toy.logged(tmp_path, "learning_rate")[-3:] == pytest.approx([0.01, 0.01, 0.005])
    assert estimator.latest_checkpoint() == str(tmp_path / "model.ckpt-20")
    scores = [
        sum(MtfModel(folder).score(toy.INPUTS, toy.TARGETS)[0]) for folder in (untrained, tmp_path)
    ]
    assert scores[1] > 0.8 * scores[0]  # It began with the weights of `untrained`.


def test_it_predicts_scores_and_evaluates_as_the_model_does(copy_of_trained, data):
    model = MtfModel(copy_of_trained, batch_size=4)
    _, input_fn = batches(data, pack=False)
    predictions = list(model.estimator().predict(input_fn))
    assert [row["inputs"].decode() for row in predictions] == toy.INPUTS
    assert [row["outputs"].decode() for row in predictions] == model.generate(toy.INPUTS)

    scores = [
        row["scores"] for row in model.estimator(score_in_predict_mode=True).predict(input_fn)
    ]
    np.testing.assert_allclose(scores, model.score(toy.INPUTS, toy.TARGETS)[0], 0, 1e-4)
    metrics = model.estimator().evaluate(input_fn)
    assert metrics["neg_log_perplexity"] == pytest.approx(
        sum(scores) / metrics["num_eval_tokens"], abs=1e-5
    )

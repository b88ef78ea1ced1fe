"""The arguments that t5 removed, and that old scripts still pass."""

import pytest
import t5.data
import toy


@pytest.mark.parametrize("extra_ids", [0, 100])
def test_sentencepiece_model_path_gives_100_sentinels_once(extra_ids, command, data, tmp_path):
    path = tmp_path / "pieces.model"
    flags = ["--vocab_size", 300, "--extra_ids", extra_ids, "--output_file", path]
    assert command("vocabulary", "--data", data / "train.csv", *flags)[0] == 0
    task = t5.data.TaskRegistry.add(
        "with_a_path",
        dataset_fn=lambda split, shuffle_files: None,
        splits=["train"],
        text_preprocessor=[],
        metric_fns=[],
        sentencepiece_model_path=path,
    )
    t5.data.TaskRegistry.remove("with_a_path")
    vocabulary = task.output_features["targets"].vocabulary
    pieces = [vocabulary.tokenizer.id_to_piece(n) for n in range(vocabulary.vocab_size)]
    assert sum("<extra_id_" in piece for piece in pieces) == 100
    assert vocabulary.decode(vocabulary.encode(toy.INPUTS[0])) == toy.INPUTS[0]

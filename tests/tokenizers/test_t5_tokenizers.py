"""T5's real tokenizer in each of the forms that it is saved in, against transformers."""

import json
import shutil

import huggingface_hub
import pytest
import transformers
from tiny_models import folder_of

from mtf_model import UsageError
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import (
    both_sides,
    is_sentencepiece,
    open_vocabulary,
    read_folder,
)

TEXTS = [
    "A well-<extra_id_0> fact, and <extra_id_99><extra_id_7> more.",
    "<extra_id_0> Größe: ﬁve  spaces, 12.5%",
    "if x { y } <sep> z",
]


@pytest.fixture(scope="module")
def spiece():
    return huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")


@pytest.fixture
def theirs():
    return transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")


def assert_same_ids(vocabulary, theirs):
    tokenizer = Tokenizer(both_sides(vocabulary))
    ids = [tokenizer.encode(text, None)["inputs"].tolist() for text in TEXTS]
    assert tokenizer.encode_all("inputs", TEXTS)[0].tolist() == [n for row in ids for n in row]
    if not is_sentencepiece(vocabulary):
        ids = [[vocabulary.original_ids[n - 1] for n in row] for row in ids]
    assert ids == theirs(TEXTS).input_ids


def opened(folder, rows):
    return read_folder(str(folder), rows, TokenizerSettings.in_folder(str(folder)))


@pytest.mark.parametrize("rows", [32100, 32103])
def test_a_resized_embedding_keeps_its_sentinels(rows, spiece, theirs, tmp_path):
    shutil.copy(spiece, tmp_path)
    assert_same_ids(opened(tmp_path, rows), theirs)


def test_a_t5_saved_with_no_spiece_model_keeps_its_ids(spiece, theirs, tmp_path):
    theirs.save_pretrained(tmp_path)
    (tmp_path / "spiece.model").unlink(missing_ok=True)
    assert_same_ids(opened(tmp_path, 32128), theirs)
    for given in (tmp_path, tmp_path / "tokenizer.json"):
        assert open_vocabulary(given).same_tokens_as(open_vocabulary(spiece))


@pytest.mark.parametrize("files", ["tokenizer.json", "spiece.model", "both"])
def test_a_token_that_transformers_added_stays_whole(files, spiece, theirs, tmp_path):
    added = ["{", "}", "<sep>"]
    theirs.add_tokens(added)
    theirs.save_pretrained(tmp_path)
    if files != "tokenizer.json":
        shutil.copy(spiece, tmp_path)
    if files == "spiece.model":
        (tmp_path / "tokenizer.json").unlink()
        ids = {text: theirs.convert_tokens_to_ids(text) for text in added}
        (tmp_path / "added_tokens.json").write_text(json.dumps(ids))
    vocabulary = opened(tmp_path, 32103)
    assert_same_ids(vocabulary, theirs)
    # Span corruption counts its sentinels down from the last id.
    assert vocabulary.encode("<extra_id_0>") == [vocabulary.vocab_size - 1]
    assert vocabulary.decode(vocabulary.encode("a<extra_id_3> b")) == "a<extra_id_3> b"


@pytest.mark.quick
def test_a_token_added_to_byt5_is_refused(tmp_path):
    folder = shutil.copytree(folder_of("byt5"), tmp_path / "byt5")
    (folder / "added_tokens.json").write_text('{"<sep>": 384}')
    with pytest.raises(UsageError, match="adds the token '<sep>' to ByT5's bytes"):
        opened(folder, 385)

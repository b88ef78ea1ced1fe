"""An output's text: how it joins its prompt, where it stops, and what its limit cuts."""

import pytest
import tiny_models
from serving import served

from mtf_model import MtfModel, UsageError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
PROMPT = "we sail"


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    """The tiny Llama, whose first token after PROMPT has a space, and whose second is special.

    Its decoder drops a text's first space, as Llama 2's does.
    """
    tokenizer = tiny_models.read(tiny_models.folder_of("llama") / "tokenizer.json")
    plain = MtfModel(tmp_path_factory.mktemp("plain"))
    plain.import_pretrained(tiny_models.folder_of("llama"))
    first, second, third = plain.generate(PROMPT, max_new_tokens=3)
    ids = tokenizer["model"]["vocab"]
    assert len({first, second, third} - set(PROMPT)) == 3
    ids[SPACE + first], ids["<turn>"] = ids.pop(first), ids.pop(second)
    turn = {**tokenizer["added_tokens"][0], "content": "<turn>", "id": ids["<turn>"]}
    tokenizer["added_tokens"].append(turn)
    spaces = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    steps = [spaces, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    tokenizer["decoder"] = {"type": "Sequence", "decoders": steps}
    folder = tiny_models.changed(
        "llama", tmp_path_factory.mktemp("llama"), "tokenizer.json", **tokenizer
    )
    MtfModel(folder.parent / "model").import_pretrained(folder)
    return MtfModel(folder.parent / "model"), first, third


def test_a_continuation_keeps_its_first_space(llama_2):
    model, first, third = llama_2
    options = {"max_new_tokens": 3}
    assert model.generate(PROMPT, **options) == f" {first}{third}"
    assert "".join(model.generate(PROMPT, stream=True, **options)) == f" {first}{third}"


def test_a_stop_may_hold_a_special_token(llama_2):
    model, first, third = llama_2
    stopped = model.generate(PROMPT, stop=f"<turn>{third}", logprobs=0)
    assert (stopped.text, len(stopped.tokens)) == (f" {first}{third}", 3)
    assert len(model.generate(PROMPT, stop=f"<turn>{first}", logprobs=0).tokens) > 3


def test_the_server_joins_cuts_and_takes_the_models_whole_context(llama_2):
    model, first, third = llama_2
    model = MtfModel(model.model_dir, seed=5)

    def texts(client, **options):
        reply = client.api.completions.create(model="any", **{"prompt": PROMPT, **options})
        return "".join(each.choices[0].text for each in (reply if "stream" in options else [reply]))

    with served(model, slots=1) as client:
        samples = [texts(client, temperature=5, max_tokens=9) for _ in range(2)]
        assert texts(client, stop=f"<turn>{third}") == f" {first}"
        assert texts(client, stop=f"<turn>{third}", stream=True) == f" {first}"
        # The model has 64 positions.
        assert client.send("/v1/models")[1]["data"][0]["max_model_len"] == 64
        assert texts(client, prompt="a" * 60, max_tokens=64) == model.generate("a" * 60)
        status, reply = client.send("/v1/completions", {"prompt": "a" * 64})
        assert (status, "the limit is 63. Shorten it." in reply["error"]["message"]) == (400, True)
    with served(model, slots=1) as client:
        assert [texts(client, temperature=5, max_tokens=9) for _ in range(2)] == samples
    assert samples[0] != samples[1]


def test_a_stream_that_hits_the_limit_says_so(trained, notices):
    model = MtfModel(trained(), sequence_length={"inputs": 12, "targets": 2})
    assert "".join(model.generate("red cat dog", stream=True)) == "rot katze"
    assert "1 of 1 output hit the limit of 2 tokens" in notices[-1]


def test_a_dead_end_names_its_input(trained):
    with pytest.raises(UsageError, match="Input 2: regex cannot be completed after 'rot'"):
        MtfModel(trained()).generate(["blue", "red"], regex="blau|rot z")

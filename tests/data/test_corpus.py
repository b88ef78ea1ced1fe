"""A corpus in each format: its lanes have every document once, on any hosts and after a stop."""

import collections
import dataclasses
import gzip
import itertools
import json
import struct

import hub_datasets
import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import toy
from streams import assert_same, assert_shares_add_up, first, on_threads

from mtf_model import ByteVocabulary, MtfModel, UsageError, register_task
from mtf_model.data.corpus import corpus, megatron, shards, tokens, writing
from mtf_model.data.packing import FeatureConverter
from mtf_model.data.sources import open_source
from mtf_model.data.stream import Position, Stream
from mtf_model.data.tasks import TaskReader, find_task
from mtf_model.io import storage
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import open_vocabulary

TEXTS = [f"{n} é{'x' * (n % 11)}" for n in range(600)]
FORMATS = ["txt", "txt.gz", "jsonl", "json.gz", "jsonl.zst", "parquet", "csv"]
FORMATS += ["ids.jsonl", "ids.parquet", "bin"]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 300)
    monkeypatch.setattr(shards, "_PARQUET_ROWS", 7)
    monkeypatch.setattr(megatron, "_BLOCK_TOKENS", 200)
    monkeypatch.setattr(tokens, "_GROUP_BYTES", 100)
    monkeypatch.setattr(corpus, "_LEAST_BYTES_IN_A_LANE", 64)


def write(path, texts):
    """Saves texts as the path's suffix says, or their ids if it has "ids" or "bin"."""
    ids = [[byte + 3 for byte in text.encode()] for text in texts]
    column, values = ("input_ids", ids) if ".ids" in path.name else ("text", texts)
    rows = [{"url": f"page{n}", column: value, "score": 1} for n, value in enumerate(values)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=40)
    if path.suffix == ".bin":
        # Each document is two sequences, as Megatron writes it with --split-sentences.
        sequences = [part for row in ids for part in (row[:2], [*row[2:], 1])]
        sizes = np.array(list(map(len, sequences)), "<i4")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(sizes), len(ids) + 1)
        arrays = (sizes, 4 * (sizes.cumsum() - sizes), np.arange(0, len(sizes) + 1, 2))
        path.with_suffix(".idx").write_bytes(header + b"".join(a.tobytes() for a in arrays))
        return path.write_bytes(np.concatenate(sequences).astype("<i4").tobytes())
    lines = list(map(json.dumps, rows)) if ".json" in path.name else ["", *texts]
    if path.suffix == ".csv":
        lines = ["url,text,score", *(",".join(map(str, row.values())) for row in rows)]
    content = ("\ufeff" + "\r\n".join(lines)).encode()
    if path.suffix == ".zst":
        content = pyarrow.compress(content, "zstd", asbytes=True)
    return path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def sharded(folder, suffix, cuts=(0, 5, 300, 420, 600)):
    for number, (start, end) in enumerate(itertools.pairwise(cuts)):
        write(folder / f"part{number % 2}" / f"{number}.{suffix}", TEXTS[start:end])
    (folder / "README.md").write_text("About the data.")
    (folder / "dataset_info.json").write_text('{"text": "About the data."}')
    return folder


def stream_of(task, model_type="lm", rows=8, lengths=(24, 24), vocabulary="bytes", **fields):
    lengths, tokenizer = Lengths(*lengths), Tokenizer(open_vocabulary(vocabulary))
    reader = TaskReader(None, lengths, model_type, tokenizer)
    source = open_source(find_task(task), "train", reader, 3, True)
    return Stream(source, FeatureConverter(model_type, lengths), (rows,), **fields)


def of(data, objective="lm", **options):
    return register_task("corpus", train=data, objective=objective, **options)


def texts_in(ids):
    return bytes(np.where(ids == 1, 10, ids - 3).tolist()).decode(errors="ignore").split("\n")[:-1]


def first_epoch(source, index, count):
    """Returns the documents that a lane gives before it comes to the second epoch."""
    cursor, ids = source.lane(index, count).endless(0, {}), []
    while not cursor.state()["corpus"][1]:
        ids.append(cursor.take(1).read(0)["targets"])
    return texts_in(np.concatenate([np.zeros(0, int), *ids[:-1]]))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(("cuts", "lanes"), [((0, 600), 3), ((0, 5, 300, 420, 600), 7)])
def test_the_lanes_have_each_document_once_and_shuffled(suffix, cuts, lanes, tmp_path):
    source = stream_of(of(sharded(tmp_path, suffix, cuts)), lengths=(1, 1)).source
    found = [first_epoch(source, index, lanes) for index in range(lanes)]
    assert sorted(itertools.chain(*found)) == sorted(TEXTS)
    assert all(texts != sorted(texts, key=TEXTS.index) for texts in found)
    assert max(map(len, found)) < 2 * len(TEXTS) / lanes


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_run_resumes_at_any_batch_and_hosts_make_one_hosts_batches(suffix, tmp_path):
    vocabulary = ByteVocabulary(extra_ids=9)
    stream = stream_of(
        of(sharded(tmp_path, suffix), "ul2"), "bitransformer", 6, (24, 24), vocabulary
    )
    whole = first(90, stream)
    assert len(whole[0].after.lanes) > 3
    for stop in (0, 41, 83):
        saved = Position(**json.loads(json.dumps(whole[stop].after.as_record())))
        assert_same(first(6, stream, saved), whole[stop + 1 : stop + 7])

    def share(workers):
        own = np.arange(6) // 2 == workers.index
        return first(9, dataclasses.replace(stream, workers=workers, own_rows=own))

    assert_shares_add_up(on_threads(3, share), whole[:9])


def test_a_host_opens_only_the_shards_of_its_rows_and_only_as_it_needs_them(tmp_path, monkeypatch):
    for number in range(160):
        write(tmp_path / f"{number}.txt", [f"{number:03} {text}" for text in TEXTS[:90]])
    stream = stream_of(of(tmp_path))
    opened, open_binary = set(), storage.open_binary
    monkeypatch.setattr(storage, "open_binary", lambda p: opened.add(p) or open_binary(p))
    (batch,) = first(1, stream)
    assert 8 <= len(opened) < 32
    assert len({texts_in(row)[0][:3] for row in batch.features["targets"]}) == 8
    opened.clear()

    def share(workers):
        own = np.arange(8) // 4 == workers.index
        return first(1, dataclasses.replace(stream, workers=workers, own_rows=own))

    encoded, encode = [], tokens.encode_joined
    monkeypatch.setattr(tokens, "encode_joined", lambda v, t: encoded.extend(t) or encode(v, t))
    on_threads(2, share)
    assert len(encoded) == len(set(encoded)) > 0


def test_another_batch_size_goes_on_with_no_text_lost_or_repeated(tmp_path):
    task = of(sharded(tmp_path, "txt"))
    rows = [batch.features["targets"] for batch in first(5, stream_of(task, rows=8))]
    before = first(2, stream_of(task, rows=8))
    after = first(8, stream_of(task, rows=3), before[-1].after)
    again = [batch.features["targets"] for batch in before + after]
    assert sorted(np.concatenate(again).tolist()) == sorted(np.concatenate(rows).tolist())
    assert after[-1].after.examples == 40


def test_a_mixture_of_a_corpus_and_pairs_keeps_its_rates_on_any_hosts(tmp_path):
    pairs = [(f"question {n}", "#") for n in range(40)]
    sources = {"text": {"train": str(sharded(tmp_path, "jsonl")), "objective": "prefix_lm"}}
    mixture = {"text": {**sources["text"], "rate": 1}, "pairs": {"train": pairs, "rate": 3}}
    stream = stream_of(mixture, "bitransformer")
    whole = first(300, stream)
    answers = sum(int((batch.features["targets"] == ord("#") + 3).sum()) for batch in whole)
    assert answers / whole[-1].after.examples == pytest.approx(0.75, abs=0.02)
    inputs = np.concatenate([batch.features["inputs"].ravel() for batch in whole])
    counts = collections.Counter(t for t in texts_in(inputs[inputs > 0]) if "question" in t)
    assert len(counts) == 40
    assert max(counts.values()) < 1.5 * min(counts.values())
    assert_same(first(3, stream, whole[200].after), whole[201:204])

    def share(workers):
        own = np.arange(8) // 4 == workers.index
        return first(4, dataclasses.replace(stream, workers=workers, own_rows=own))

    assert_shares_add_up(on_threads(2, share), whole[:4])


@pytest.mark.parametrize("suffix", ["jsonl.zst", "bin"])
def test_held_out_documents_are_never_trained_on(suffix, tmp_path):
    task = of(sharded(tmp_path, suffix), validation_share=0.2)
    trained = first_epoch(stream_of(task, lengths=(1, 1)).source, 0, 1)
    reader = TaskReader(None, Lengths(9, 9), "lm", Tokenizer(open_vocabulary("bytes")))
    ((_, readable),) = reader.tasks(task, "validation")
    held = reader.records(readable, "validation", 0, False)
    held = texts_in(np.concatenate([record["targets"] for record in held]))
    assert sorted(trained + held) == sorted(TEXTS)
    assert 90 < len(held) < 150


@pytest.mark.parametrize("suffix", ["txt", "json.gz", "parquet", "bin", "csv"])
def test_a_large_corpus_has_its_examples_estimated(suffix, tmp_path, monkeypatch):
    task = of(sharded(tmp_path, suffix, (0, 200, 400, 600)))
    exact = stream_of(task).source.count()
    assert exact == -(-sum(len(text.encode()) + 1 for text in TEXTS) // 24)
    monkeypatch.setattr("mtf_model.data.corpus.examples._MOST_BYTES_COUNTED", 0)
    assert stream_of(task).source.count() == pytest.approx(exact, rel=0.15)
    assert stream_of(task).steps_in(2) == pytest.approx(2 * exact / 8, rel=0.15)


DAMAGE = {
    "json.gz": lambda content: content[:-40],
    "jsonl.zst": lambda content: content[:-40],
    "parquet": lambda content: content[:-40],
    "bin": lambda content: content[:-40],
    "jsonl": lambda content: content[:-9],
    "ids.jsonl": lambda content: content.replace(b"[", b"[99999, "),
}


@pytest.mark.parametrize("suffix", DAMAGE)
def test_a_damaged_shard_is_named(suffix, tmp_path):
    path = sharded(tmp_path, suffix) / "part1" / f"3.{suffix}"
    path.write_bytes(DAMAGE[suffix](path.read_bytes()))
    with pytest.raises(UsageError, match=f"^{path} (cannot be read|has the id)"):
        first(200, stream_of(of(tmp_path)))


def test_a_damaged_shard_costs_no_step_and_the_mended_run_goes_on(data, tmp_path, monkeypatch):
    for number in range(48):
        write(tmp_path / "text" / f"{number:02}.json.gz", TEXTS[number : number + 60])

    def train(folder):
        model = toy.steady_model(tmp_path / folder, data, vocabulary="bytes", batch_size=32)
        return model.train(of(tmp_path / "text"), 110)

    train("whole")
    order = tokens.TokenStream(None, None, seed=0)._order(48, 0)
    path = tmp_path / "text" / f"{order[3]:02}.json.gz"
    content = path.read_bytes()
    path.write_bytes(content[:-8] + bytes(8))
    with pytest.raises(UsageError, match=f"{path} cannot be read"):
        train("stopped")
    assert 30 < toy.steps(tmp_path / "stopped")[-1] == toy.logged(tmp_path / "stopped", "step")[-1]
    path.write_bytes(content)
    train("stopped")
    assert toy.logged(tmp_path / "stopped", "loss") == toy.logged(tmp_path / "whole", "loss")


def test_a_task_reads_its_corpus_as_it_is_when_it_is_used(tmp_path, command):
    write(tmp_path / "text.jsonl", TEXTS[:3])
    task = of(tmp_path)
    write(tmp_path / "text.jsonl", TEXTS)
    assert len(first_epoch(stream_of(task, lengths=(1, 1)).source, 0, 1)) == len(TEXTS)
    shown = command("data", tmp_path, "--objective", "lm")[1].splitlines()
    assert [json.loads(line)["targets"] for line in shown] == TEXTS


@pytest.mark.parametrize("suffix", ["bin", "json.gz"])
def test_eval_takes_the_documents_that_a_run_held_out(suffix, data, tmp_path, command):
    text = sharded(tmp_path / "text", suffix)
    model = toy.steady_model(tmp_path / "run", data, vocabulary="bytes", validate_every=1)
    result = model.train(of(text, validation_share=0.1), 1)
    flags = ["--model_dir", tmp_path / "run", "--data", text, "--objective", "lm", "--json"]
    assert json.loads(command("eval", *flags)[1])["loss"] == pytest.approx(result.best_value)


def test_half_of_a_surrogate_pair_is_left_out(tmp_path):
    (tmp_path / "web.jsonl").write_text('{"text": "cut \\ud83d short \\ud83d\\ude00"}')
    assert first_epoch(stream_of(of(tmp_path), lengths=(1, 1)).source, 0, 1) == ["cut  short 😀"]


def test_a_folder_with_two_splits_or_no_data_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no data files"):
        of(tmp_path)
    for name in ("c4-train.0.json.gz", "c4-validation.0.json.gz"):
        write(tmp_path / name, TEXTS)
    with pytest.raises(UsageError, match=r"files for 'train' and for 'validation'.*\*train\*"):
        of(tmp_path)


@pytest.mark.parametrize("path", ["", "/part0", "/part*/*.parquet"])
def test_a_dataset_on_the_hub_gives_the_batches_of_its_copy(path, tmp_path, monkeypatch):
    expected = first(5, stream_of(of(f"{sharded(tmp_path, 'parquet')}{path}")))
    with hub_datasets.serving(tmp_path) as (endpoint, read):
        files = huggingface_hub.HfFileSystem(endpoint=endpoint, token=False)
        monkeypatch.setattr(storage, "_hub_files", lambda: files)
        assert_same(first(5, stream_of(of(f"hf://{hub_datasets.NAME}{path}"))), expected)
        assert read
        with pytest.raises(UsageError, match="There is no file 'hf://datasets/no/such'"):
            of("hf://datasets/no/such")


@pytest.mark.parametrize("group_bytes", [1, 2**16])
@pytest.mark.parametrize(
    ("lengths", "ends"),
    [((128,) * 4, 0), ((128, 128, 128, 5), 0), ((128, 129) * 2, 4), ((7,) * 4, 4)],
)
def test_packed_rows_of_one_long_document_get_no_ends(
    lengths, ends, group_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(tokens, "_GROUP_BYTES", group_bytes)
    write(path := tmp_path / "book.ids.jsonl", ["a" * length for length in lengths])
    assert len(first_epoch(stream_of(of(path), lengths=(1, 1)).source, 0, 1)) == ends


def test_tokenize_goes_on_in_shares_and_only_its_vocabulary_reads_it(data, tmp_path, command):
    text, out = sharded(tmp_path / "text", "jsonl.zst"), tmp_path / "tokens"
    flags = ["tokenize", "--data", text, "--output_dir", out, "--vocabulary"]
    assert command(*flags, "bytes", "--share", "2/2")[0] == 0
    with pytest.raises(UsageError, match="has 2 of its 4 parts"):
        stream_of(of(out))
    (out / "000000.bin").write_bytes(b"left by a process that was killed")
    status, _, said = command(*flags, "bytes")
    assert (status, "in 2 of its 4 parts. 2 were there already" in said) == (0, True)
    assert sorted(first_epoch(stream_of(of(out), lengths=(1, 1)).source, 0, 1)) == sorted(TEXTS)
    with pytest.raises(UsageError, match="tokenized with the vocabulary bytes"):
        stream_of(of(out), vocabulary=data / "words.model")
    assert "of another vocabulary" in command(*flags, data / "words.model")[2]
    assert "must be I/N" in command(*flags, "bytes", "--share", "3/2")[2]


@pytest.mark.long
def test_processes_write_a_published_tokenizers_own_ids(tmp_path, monkeypatch, command):
    import tokenizers

    monkeypatch.setattr(writing, "_LEAST_BYTES", 2000)
    write(tmp_path / "text.txt", TEXTS)
    flags = ["--data", tmp_path / "text.txt", "--output_dir", tmp_path / "out"]
    assert command("tokenize", *flags, "--vocabulary", "distilbert/distilgpt2")[0] == 0
    theirs = tokenizers.Tokenizer.from_pretrained("distilbert/distilgpt2")
    parts = [np.fromfile(path, "<u2") for path in sorted((tmp_path / "out").glob("*.bin"))]
    assert len(parts) > 2
    expected = [n for text in TEXTS for n in (*theirs.encode(text).ids, 50256)]
    assert np.concatenate(parts).tolist() == expected
    model = MtfModel.from_pretrained("distilbert/distilgpt2", sequence_length=32)
    of_text, of_ids = (
        model.eval(register_task("c", validation=tmp_path / name, objective="lm"))["loss"]
        for name in ("text.txt", "out")
    )
    assert of_ids == of_text


def test_a_vocabulary_is_made_from_all_over_a_corpus_and_can_keep_whitespace(
    tmp_path, command, monkeypatch
):
    monkeypatch.setattr("mtf_model.data.vocabulary_training._MAX_CHARACTERS", 20000)
    code = "def {}(x):\n    return\t{}\n"
    for number, name in enumerate(["first", "middle", "zzlast"]):
        write(tmp_path / "code" / f"{number}.jsonl", [code.format(name, n) for n in range(2000)])
    flags = ["--data", tmp_path / "code", "--output_file", tmp_path / "code.model"]
    status, _, said = command("vocabulary", *flags, "--vocab_size", 400, "--keep_whitespace")
    assert status == 0
    assert int(said.split("from ")[-1].split()[0].replace(",", "")) < 1000
    tokenizer = Tokenizer(open_vocabulary(tmp_path / "code.model"))
    pieces = tokenizer.vocabularies.targets.tokenizer.encode("fmz", out_type=str)
    assert "".join(pieces) == "▁fmz"  # A letter that it had not seen would be spelt as a byte.
    text = "  " + code.format("f", 1)
    assert tokenizer.decode(tokenizer.encode(None, text)["targets"]) == text


def test_a_task_with_an_objective_refuses_metrics():
    with pytest.raises(UsageError, match="objective='lm' has only a loss"):
        register_task("with_metrics", train=TEXTS, objective="lm", metrics="bleu")

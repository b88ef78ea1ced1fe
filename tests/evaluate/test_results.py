"""What `eval` and `report` show of a model's mistakes."""

import csv
import html.parser
import json
import shutil

import pytest
import sacrebleu
import toy

from mtf_model import MtfModel, UsageError, register_task

pytestmark = pytest.mark.quick
HOSTILE = "=<script>alert(1)</script>"
# The model translates each word, so it gets the last four wrong.
ROWS = [
    *[("red", "rot")] * 3,
    *[("blue", "blau")] * 2,
    ("cat", "katze"),
    ("blue", "rot"),
    ("red", "katze"),
    ("dog", "katze"),
    ("fox", HOSTILE),
]


@pytest.fixture(scope="module")
def evaluated(trained, tmp_path_factory):
    """A copy of the trained model, the metrics of its evaluation on ROWS, and the table's rows."""
    folder = tmp_path_factory.mktemp("evaluated")
    model = MtfModel(shutil.copytree(trained(), folder / "run"))
    names = "accuracy,precision,recall,f1,unknown_labels,chrf"
    metrics = model.eval(toy.task(folder, ROWS, metrics=names))
    path = folder / "run" / "validation_eval" / "rows_400_table.csv"
    with open(path, encoding="utf-8-sig", newline="") as file:
        return model, metrics, list(csv.DictReader(file))


@pytest.mark.parametrize("option", [{"beam_size": 2}, {"temperature": 0}, {"choices": ["rot"]}])
def test_eval_refuses_an_option_of_decoding_when_it_only_scores(option, evaluated, tmp_path):
    model, _, _ = evaluated
    with pytest.raises(UsageError, match=f"{next(iter(option))} cannot apply, .* is only scored"):
        model.eval(toy.task(tmp_path, ROWS), eval_with_score=True, **option)


def test_the_metrics_of_classes(evaluated):
    _, metrics, table = evaluated
    said = [row["prediction"] for row in table]
    assert said == ["rot"] * 3 + ["blau"] * 2 + ["katze", "blau", "rot", "hund", "fuchs"]
    precision = {HOSTILE: 0, "blau": 200 / 3, "katze": 100, "rot": 75}
    recall = {HOSTILE: 0, "blau": 100, "katze": 100 / 3, "rot": 75}
    f1 = {HOSTILE: 0, "blau": 80, "katze": 50, "rot": 75}
    for name, expected in (("precision", precision), ("recall", recall), ("f1", f1)):
        assert metrics[f"{name}_per_class"] == pytest.approx(expected)
        assert metrics[name] == pytest.approx(sum(expected.values()) / 4)
    assert (metrics["accuracy"], metrics["unknown_labels"]) == (60, 20)
    assert metrics["chrf"] == sacrebleu.corpus_chrf(said, [[target for _, target in ROWS]]).score


def test_chrf_takes_the_best_of_several_answers(data):
    (chrf,) = register_task("chrf", data / "test.csv", metrics="chrf").predict_metric_fns
    assert chrf([["rot", "scharlach"], "blau"], ["scharlach", "blau"]) == {"chrf": 100}


def test_the_table_has_each_example_and_keeps_text_as_text(evaluated):
    model, _, table = evaluated
    inputs, targets = map(list, zip(*ROWS, strict=True))
    assert [row["input"] for row in table] == inputs
    assert [row["target"] for row in table] == [*targets[:-1], f"'{HOSTILE}"]
    assert [row["correct"] for row in table] == ["True"] * 6 + ["False"] * 4
    scores, _ = model.score(inputs, targets)
    assert [float(row["score"]) for row in table] == pytest.approx(scores, abs=1e-4)


def test_a_limit_samples_the_whole_split_and_knows_all_its_labels(evaluated, tmp_path):
    rows = [("red", "rot"), ("red", "blau"), ("blue", "rot"), ("cat", "katze")]
    task = toy.task(tmp_path, rows, metrics="accuracy,unknown_labels")
    metrics = evaluated[0].eval(task, summary_dir=tmp_path, limit=2)
    assert (tmp_path / "rows_inputs").read_text().split() == ["red", "blue"]
    assert (metrics["examples"], metrics["accuracy"], metrics["unknown_labels"]) == (2, 50, 0)
    with pytest.raises(UsageError, match="limit=0 must be a whole number"):
        evaluated[0].eval(task, limit=0)


def test_the_command_prints_a_row_for_each_class(evaluated, command, tmp_path):
    path = toy.write_csv(tmp_path / "rows.csv", ROWS)
    flags = ("--data", path, "--metrics", "f1,recall", "--summary_dir", tmp_path, "--limit", 99)
    status, output, _ = command("eval", "--model_dir", evaluated[0].model_dir, *flags)
    lines = [line.split() for line in output.splitlines()]
    assert status == 0
    assert ["f1", "51.2500"] in lines
    assert lines[-5] == ["class", "f1", "recall"]
    assert lines[-3] == ["blau", "80.0000", "100.0000"]


class Page(html.parser.HTMLParser):
    """The tags of a page, and the rows of the table under each heading."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.tables, self.open = set(), {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open = tag
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.open = None

    def handle_data(self, text):
        if self.open in ("h2", "h3"):
            self.rows = self.tables.setdefault(text, [])
        elif self.open in ("td", "th"):
            self.rows[-1][-1] += text


def test_the_report_shows_the_mistakes_as_text(evaluated, command):
    model, *_ = evaluated
    status, output, errors = command("report", "--model_dir", model.model_dir)
    assert (status, output) == (0, f"{model.model_dir}/report.png\n")
    assert f"{model.model_dir}/report.html" in errors
    with open(f"{model.model_dir}/report.html", encoding="utf-8") as file:
        page = Page(file.read())
    assert "img" in page.tags
    assert "script" not in page.tags
    assert page.tables["Confusion matrix at step 400"] == [
        ["", HOSTILE, "blau", "katze", "rot", "(no known label)"],
        [HOSTILE, "", "", "", "", "1"],
        ["blau", "", "2", "", "", ""],
        ["katze", "", "", "1", "1", "1"],
        ["rot", "", "1", "", "3", ""],
    ]
    worst = page.tables["The worst examples at step 400"][1:]
    assert sorted(tuple(row[:2]) for row in worst) == sorted(ROWS[6:])
    scores = [float(row[3]) for row in worst]
    assert scores == sorted(scores)
    header, row = page.tables["Evaluation of rows (validation)"]
    assert row[header.index("accuracy")] == "60"
    assert Page(model.report()._repr_html_()).tables == page.tables


def test_a_report_needs_no_training_and_survives_damage(command, tmp_path):
    folder = tmp_path / "test_eval"
    folder.mkdir()
    (folder / "mine_0_metrics.json").write_text(json.dumps({"step": 0, "bleu": 12.5}))
    (folder / "mine_0_mistakes.json").write_text('{"worst": [[1]], "confusion": []}')
    status, output, errors = command("report", "--model_dir", tmp_path)
    assert (status, output) == (0, f"{tmp_path}/report.html\n")
    assert "mine_0_mistakes.json is damaged" in errors
    tables = Page((tmp_path / "report.html").read_text()).tables
    assert tables == {"Evaluation of mine (test)": [["step", "bleu"], ["0", "12.5"]]}


def test_an_evaluation_replaces_no_earlier_one_and_no_other_file(evaluated, command, tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()
    (folder / "test_inputs").write_text("another tool's")
    for place in "ab":
        (tmp_path / place).mkdir()
    runs = {
        ("a/test.csv", "accuracy"): ROWS[:2],
        ("b/test.csv", "accuracy"): ROWS[5:7],
        ("b/test.csv", "chrf"): ROWS[5:7],
        ("a/test.en.csv", "accuracy"): ROWS[3:5],
        ("a/test.de.csv", "accuracy"): ROWS[7:9],
    }
    for count, ((name, metric), rows) in enumerate([*runs.items(), next(iter(runs.items()))], 1):
        before, path = toy.snapshot(folder), toy.write_csv(tmp_path / name, rows)
        flags = ("--data", path, "--metrics", metric, "--summary_dir", folder)
        status, _, errors = command("eval", "--model_dir", evaluated[0].model_dir, *flags)
        assert status == 0, errors
        assert before.items() <= toy.snapshot(folder).items()
        # The last evaluation repeats the first, and adds no copy of it.
        assert len(list(folder.glob("*_table.csv"))) == min(count, len(runs))
        table = errors.split(" are in ")[1].strip().removesuffix(".")
        with open(table, encoding="utf-8-sig", newline="") as file:
            assert [(row["input"], row["target"]) for row in csv.DictReader(file)] == rows


def test_the_command_spells_out_a_labels_escape_codes(evaluated, command, tmp_path):
    path = toy.write_csv(tmp_path / "rows.csv", [("red", "\x1b[2Jrot"), ("blue", "blau")])
    flags = ("--data", path, "--metrics", "f1", "--summary_dir", tmp_path)
    _, output, _ = command("eval", "--model_dir", evaluated[0].model_dir, *flags)
    assert "\x1b" not in output
    assert "\\x1b[2Jrot" in output


def test_preferences_are_scored_and_not_decoded(evaluated, command, tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("prompt,chosen,rejected\nred,rot,blau\nblue,rot,blau\n")
    flags = ("--data", path, "--objective", "dpo", "--json", "--summary_dir", tmp_path)
    metrics = json.loads(command("eval", "--model_dir", evaluated[0].model_dir, *flags)[1])
    assert metrics["preference_accuracy"] == 50
    assert "accuracy" not in metrics
    assert not list(tmp_path.glob("*_outputs"))

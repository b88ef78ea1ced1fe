"""The parts of the benchmark that translate NTREX as paragraphs, and by minimum Bayes risk."""

import itertools
import pathlib

import sacrebleu
import workloads
from contenders import show
from entrants import Command, Entrants, mtf_model
from whole_commands import output_of, timed

_LINES_IN_A_PARAGRAPH, _INDENT, _MAX_BLEU_LOST = 5, "    ", 0.5
_LEAST_GAIN_OF_MBR = 2
# A run on one line in this many caches the programs.
_WARM_UP_STRIDE = 24


def paragraphs(entrants: Entrants, data: pathlib.Path) -> None:
    """Translates NTREX line by line, and as a document of indented paragraphs with blank lines.

    A headline has no full stop, so it ends its paragraph, as it would in a real document. A first
    document runs headlines into the next sentence instead, where no segmenter can find their ends.
    That one is only scored. It and a first run of the lines cache the programs for the timed turns.
    """
    english, german = _ntrex(data)
    by_line = _Files(entrants, "lines", english)
    lines = by_line.ours("--split", "none")
    output_of(lines)

    def document(name: str, groups: list[list[int]]) -> _Files:
        texts = _joined(english, groups)
        return _Files(entrants, name, [line for text in texts for line in (_INDENT + text, "")])

    def bleu_lost(work: str, files: _Files, groups: list[list[int]]) -> float:
        given, written = files.source.read_text(encoding="utf-8").splitlines(), files.outputs()
        if list(map(_layout_of, written)) != list(map(_layout_of, given)):
            raise SystemExit("A paragraph, a blank line or an indent is out of place.")
        ours, theirs = (
            sacrebleu.corpus_bleu(texts, [_joined(german, groups)]).score
            for texts in (written[::2], _joined(by_line.outputs(), groups))
        )
        print(f"| {work} | {ours:.2f} | {theirs:.2f} | |", flush=True)
        return theirs - ours

    blind, groups = _grouped([False] * len(english)), _grouped(list(map(_is_a_headline, english)))
    run_on, natural = document("run-on", blind), document("document", groups)
    output_of(run_on.ours())
    turns = [(timed(natural.ours()), timed(lines)) for _ in range(2)]
    show("Translating NTREX as paragraphs, int8: line by line", *zip(*turns, strict=True))
    lost = bleu_lost("BLEU of those translations", natural, groups)
    bleu_lost("BLEU if headlines run into the next sentence", run_on, blind)
    if lost > _MAX_BLEU_LOST:
        raise SystemExit(f"More than {_MAX_BLEU_LOST} BLEU was lost.")


def mbr(entrants: Entrants, data: pathlib.Path) -> None:
    """Times whole commands in int8, ours with their programs cached, and gives each one's chrF."""
    english, german = _ntrex(data)
    files, few = (
        _Files(entrants, "mbr", english),
        _Files(entrants, "few", english[::_WARM_UP_STRIDE]),
    )
    prefixed = _Files(entrants, "prefixed", [workloads.TRANSLATION_PREFIX + t for t in english])
    samples = workloads.MBR_SAMPLES

    def measured(command: Command, written: _Files) -> tuple[float, float]:
        return timed(command), sacrebleu.corpus_chrf(written.outputs(), [german]).score

    def ours(*options: object) -> tuple[float, float]:
        output_of(few.ours("--split", "none", *options))
        return measured(files.ours("--split", "none", *options), files)

    seconds, chrf = ours("--mbr", samples, "--top_k", workloads.MBR_TOP_K, "--seed", 0)
    theirs = entrants.ctranslate2("mbr", "int8", prefixed.source, prefixed.output)
    their_seconds, their_chrf = measured(theirs, prefixed)
    work = f"MBR among {samples} samples of the top {workloads.MBR_TOP_K}, {len(english)} lines"
    show(f"{work}, int8: CTranslate2 and fastchrf", [seconds], [their_seconds])
    print(f"| chrF of those translations | {chrf:.2f} | {their_chrf:.2f} | |", flush=True)
    for way, options in {
        "by MBR with its default sampling": ("--mbr", samples, "--seed", 0),
        f"with beam {workloads.BEAMS}": ("--beam_size", workloads.BEAMS, "--early_stopping"),
        "greedily": (),
    }.items():
        print("| The same lines {} | {:.3g} s, chrF {:.2f} | | |".format(way, *ours(*options)))
    if their_seconds < _LEAST_GAIN_OF_MBR * seconds:
        raise SystemExit(f"MBR must be {_LEAST_GAIN_OF_MBR} times as fast as CTranslate2's.")


class _Files:
    """A file of English lines, and the file for their translations."""

    def __init__(self, entrants: Entrants, name: str, lines: list[str]) -> None:
        self.source, self.output = (entrants.folder / f"{name}.{code}" for code in ("en", "de"))
        self.source.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        self._model = entrants.model

    def ours(self, *options: object) -> Command:
        flags = {
            "model_dir": self._model,
            "input_file": self.source,
            "output_file": self.output,
            "target_language": "de",
            "quantize": "int8",
            "max_new_tokens": workloads.TRANSLATION_LIMIT,
        }
        return mtf_model("predict", *(f"--{k}={value}" for k, value in flags.items()), *options)

    def outputs(self) -> list[str]:
        return self.output.read_text(encoding="utf-8").splitlines()


def _ntrex(data: pathlib.Path) -> list[list[str]]:
    paths = (data / f"ntrex/newstest2019.{code}.txt" for code in ("en", "de"))
    return [path.read_text(encoding="utf-8").splitlines() for path in paths]


def _is_a_headline(line: str) -> bool:
    return not line.rstrip("\"')” ").endswith((".", "!", "?"))


def _grouped(ends_a_paragraph: list[bool]) -> list[list[int]]:
    """Returns the numbers of each paragraph's lines."""
    groups: list[list[int]] = []
    for number in range(len(ends_a_paragraph)):
        if not groups or len(groups[-1]) == _LINES_IN_A_PARAGRAPH or ends_a_paragraph[number - 1]:
            groups.append([])
        groups[-1].append(number)
    return groups


def _joined(lines: list[str], groups: list[list[int]]) -> list[str]:
    return [" ".join(lines[number] for number in group).strip() for group in groups]


def _layout_of(line: str) -> tuple[str, bool]:
    """Returns a line's indent, and whether it has any text."""
    return "".join(itertools.takewhile(str.isspace, line)), bool(line.strip())

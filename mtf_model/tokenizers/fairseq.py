"""The tokenizers of M2M100, NLLB and mBART, as transformers' classes for them build them.

Each is a SentencePiece model whose pieces fairseq numbered in its own way, followed by a token for
each language. The class, and not `tokenizer.json`, says where such a token goes in a text.
"""

import base64
import dataclasses
import json
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.io import json_files, path_guards, storage
from mtf_model.tokenizers import tokenizer_json
from mtf_model.tokenizers.tokenizer_json import TOKENIZER_FILE
from mtf_model.tokenizers.tokenizer_settings import CONFIG, TOKENIZER_CONFIG, TokenizerSettings

MODEL_FILE, _IDS = "sentencepiece.bpe.model", "vocab.json"
_END, _UNKNOWN, _MASK = "</s>", "<unk>", "<mask>"
_FIRST = ("<s>", "<pad>", _END, _UNKNOWN)
M2M100 = "M2M100Tokenizer"
_CLASS_BY_MODEL_TYPE = {"m2m_100": M2M100, "mbart": "MBartTokenizer"}

# These models' files do not list their languages, whose order gives the ids.
_MBART = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_ADDED_BY_MBART_50 = (
    "af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF "
    "pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)
_M2M100 = (
    "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu "
    "ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr "
    "ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk "
    "ur uz vi wo xh yi yo zh zu"
)
_WMT21 = "en ha is ja cs ru zh de"


@dataclasses.dataclass(frozen=True)
class LanguageMarks:
    """How a tokenizer marks the language of a text.

    Attributes:
        source: The code of the inputs' language, unless a call gives another.
        target: That of the targets, if the tokenizer's config names one.
        spelling: The format that makes a code into its token.
        follows_text: Whether the token comes after the text's end token, and not before the text.
        built_in: The codes that the class always has, in the order of their ids.
    """

    source: str
    target: str | None = None
    spelling: str = "{}"
    follows_text: bool = False
    built_in: str = ""

    def token(self, code: str) -> str:
        return self.spelling.format(code)


_CLASSES = {
    M2M100: LanguageMarks("en", spelling="__{}__", built_in=_M2M100),
    "NllbTokenizer": LanguageMarks("eng_Latn"),
    "MBartTokenizer": LanguageMarks("en_XX", follows_text=True, built_in=_MBART),
    "MBart50Tokenizer": LanguageMarks("en_XX", built_in=f"{_MBART} {_ADDED_BY_MBART_50}"),
}


def _class_of(settings: TokenizerSettings) -> str:
    implied = _CLASS_BY_MODEL_TYPE.get(str(settings.fields_of(CONFIG).get("model_type")))
    return str(settings.tokenizer_class or implied).removesuffix("Fast")


def marks_of(settings: TokenizerSettings) -> LanguageMarks | None:
    """Returns how a model's tokenizer marks languages, or None if it is of no class here."""
    if not (marks := _CLASSES.get(kind := _class_of(settings))):
        return None
    config = settings.fields_of(TOKENIZER_CONFIG)
    is_legacy = kind == "NllbTokenizer" and bool(config.get("legacy_behaviour"))
    return dataclasses.replace(
        marks,
        source=config.get("src_lang") or marks.source,
        target=config.get("tgt_lang"),
        follows_text=marks.follows_text or is_legacy,
        built_in=_WMT21 if config.get("language_codes") == "wmt21" else marks.built_in,
    )


def is_in(folder: str, settings: TokenizerSettings) -> bool:
    paths = (path_guards.to_read(folder, name) for name in (MODEL_FILE, TOKENIZER_FILE))
    return marks_of(settings) is not None and any(map(storage.exists, paths))


def read_definition(folder: str, settings: TokenizerSettings) -> str:
    """Returns the text of a `tokenizer.json` that marks each text with the source's language."""
    marks = marks_of(settings)
    assert marks is not None
    if storage.exists(path := path_guards.to_read(folder, TOKENIZER_FILE)):
        definition = tokenizer_json.read_definition(path, settings)
    else:
        definition = _from_sentencepiece(folder, settings, marks)
    definition = tokenizer_json.with_added_tokens(definition, settings.added_tokens)
    tokenizer, _ = tokenizer_json.parsed(definition)
    for field, code in (("src_lang", marks.source), ("tgt_lang", marks.target)):
        if code is not None and tokenizer.token_to_id(marks.token(code)) is None:
            raise ValueError(f"it has no token for the language {code!r}, which is its {field}")
    language, end = map(tokenizer.token_to_id, (marks.token(marks.source), _END))
    around = ([], [end, language]) if marks.follows_text else ([language], [end])
    return tokenizer_json.with_tokens_around_texts(definition, *around)


def _from_sentencepiece(folder: str, settings: TokenizerSettings, marks: LanguageMarks) -> str:
    from mtf_model.tokenizers import conversion

    model = storage.read_bytes(path_guards.to_read(folder, MODEL_FILE))
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    last = list(map(marks.token, marks.built_in.split()))
    if _class_of(settings) == M2M100:
        ids = json_files.read_object(path_guards.to_read(folder, _IDS))
        if sorted(ids.values()) != list(range(len(ids))):
            raise ValueError(f"the ids in {_IDS} do not run from 0 without a gap")
        pieces = sorted(ids, key=ids.__getitem__)
    else:
        # SentencePiece begins with <unk>, <s> and </s>, so each of its other ids moves up by one.
        pieces = [*_FIRST, *list(scores)[3:]]
        if not last and not settings.added_tokens:
            listed = dict.fromkeys(token["content"] for token in settings.all_special_tokens)
            last = [text for text in listed if text not in (*_FIRST, _MASK)]
        last += [_MASK] if last else []
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        pieces += last  # mBART-50's class renumbers a list of pieces that has no languages.
    scored = [(text, scores.get(text, 0.0)) for text in pieces]
    tokenizer = conversion.as_tokenizer(proto, scored, pieces.index(_UNKNOWN))
    tokenizer.add_special_tokens([*_FIRST, *last])
    fields = json.loads(tokenizer.to_str())
    if merges := fields["model"].get("merges"):
        # SentencePiece never makes a token that only vocab.json has.
        fields["model"]["merges"] = [pair for pair in merges if "".join(pair) in scores]
    if _class_of(settings) == M2M100:  # That class strips each text that it decodes.
        outer_space = {"type": "Replace", "pattern": {"Regex": r"\A\s+|\s+\z"}, "content": ""}
        fields["decoder"]["decoders"].append(outer_space)
    return json.dumps(fields, ensure_ascii=False)


def as_m2m100_files(definition: str, settings: TokenizerSettings) -> dict[str, Any] | None:
    """Returns the files that M2M100's class reads, or None if they cannot hold the tokenizer."""
    marks, fields = marks_of(settings), json.loads(definition)
    ids, merges = fields["model"]["vocab"], fields["model"].get("merges")
    # The class knows only its built-in languages.
    if (
        marks is None
        or merges is None
        or {marks.source, marks.target} - {None, *marks.built_in.split()}
    ):
        return None
    added = {token["id"]: token["content"] for token in fields["added_tokens"]}
    languages = enumerate(map(marks.token, marks.built_in.split()), len(ids))
    if any(added.get(number) != text for number, text in languages):
        return None
    # SentencePiece makes the best piece first, so a piece scores by its first place in the merges.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    proto = sentencepiece_model_pb2.ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    for step in (fields["normalizer"] or {}).get("normalizers", []):
        if charsmap := step.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
    proto.pieces.add(piece=_UNKNOWN, type=proto.SentencePiece.UNKNOWN)
    for text in ids:
        if text in ranks or len(text) == 1:
            proto.pieces.add(piece=text, score=-ranks.get(text, len(merges)))
    return {MODEL_FILE: proto.SerializeToString(), _IDS: ids}

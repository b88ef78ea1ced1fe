"""Pegasus's tokenizer: a SentencePiece model with reserved tokens after its first two pieces."""

from sentencepiece import sentencepiece_model_pb2

from mtf_model import limits
from mtf_model.io import path_guards, storage
from mtf_model.tokenizers import tokenizer_json
from mtf_model.tokenizers.tokenizer_json import TOKENIZER_FILE
from mtf_model.tokenizers.tokenizer_settings import CONFIG, TOKENIZER_CONFIG, TokenizerSettings

MODEL_FILE = "spiece.model"
_USUAL_OFFSET = 103


def is_in(folder: str, settings: TokenizerSettings) -> bool:
    is_implied = settings.fields_of(CONFIG).get("model_type") == "pegasus"
    kind = settings.tokenizer_class or ("PegasusTokenizer" if is_implied else None)
    paths = (path_guards.to_read(folder, name) for name in (MODEL_FILE, TOKENIZER_FILE))
    return kind in ("PegasusTokenizer", "PegasusTokenizerFast") and any(map(storage.exists, paths))


def read_definition(folder: str, settings: TokenizerSettings) -> str:
    """Returns the text of the folder's `tokenizer.json`, or of one made from its pieces."""
    if storage.exists(path := path_guards.to_read(folder, TOKENIZER_FILE)):
        return tokenizer_json.read_definition(path, settings)
    from mtf_model.tokenizers import conversion

    offset = settings.fields_of(TOKENIZER_CONFIG).get("offset", _USUAL_OFFSET)
    offset = limits.VOCABULARY.whole_number(f"{folder}'s offset", offset, 0)
    reserved = ["<mask_1>", "<mask_2>", *(f"<unk_{n}>" for n in range(2, offset))][:offset]
    model = storage.read_bytes(path_guards.to_read(folder, MODEL_FILE))
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    for piece in proto.pieces:
        # transformers takes <n>, which stands for a line break, as an ordinary piece.
        if piece.type == piece.USER_DEFINED:
            piece.type = piece.NORMAL
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    scored[2:2] = [(text, -100.0) for text in reserved]
    unknown = proto.trainer_spec.unk_id + offset
    tokenizer = conversion.as_tokenizer(proto, scored, unknown)
    tokenizer.add_special_tokens([text for text, _ in (*scored[: offset + 2], scored[unknown])])
    return tokenizer_json.with_tokens_around_texts(tokenizer.to_str(), [], [1])

"""Records what transformers writes, with no keyword, for tiny models that ask for a way to search.

Usage: .venv-torch/bin/python scripts/generation_references.py

Each model is one of tests/fixtures, with further fields in its generation_config.json.
"""

import json
import pathlib
import re
import shutil
import tempfile
from typing import Any

import torch
import transformers

_FIXTURES = pathlib.Path(__file__).parents[1] / "tests/fixtures"
_PROMPTS = ["the quick brown fox", "over", "a lazy dog", "my red hen", "we sail at dawn"]
# `min_length` and `max_length` count a language model's prompt, so its are higher by this much.
_LONGEST_PROMPT = 20
_WAYS: dict[str, dict[str, Any]] = {
    "summary": {
        **{"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        **{"min_length": 6, "max_length": 14, "forced_eos_token_id": "the end token"},
        **{"no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    },
    "beams": {"num_beams": 4, "max_new_tokens": 16},
    "exhaustive": {
        **{"num_beams": 2, "length_penalty": 0.7, "early_stopping": "never", "max_length": 18},
        **{"repetition_penalty": 2.0, "renormalize_logits": True},
    },
    "greedy": {
        **{"min_new_tokens": 5, "max_length": 12, "forced_eos_token_id": "the end token"},
        **{"no_repeat_ngram_size": 3, "repetition_penalty": 1.5},
    },
}


def fields_for(way: dict[str, Any], own: dict[str, Any], has_encoder: bool) -> dict[str, Any]:
    fields, ends = dict(way), own["eos_token_id"]
    if "forced_eos_token_id" in fields:
        fields["forced_eos_token_id"] = ends[-1] if isinstance(ends, list) else ends
    for name in () if has_encoder else fields.keys() & {"min_length", "max_length"}:
        fields[name] += _LONGEST_PROMPT if name == "max_length" else _LONGEST_PROMPT // 2
    return fields


def outputs_of(folder: pathlib.Path, has_encoder: bool) -> list[str]:
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32).eval()
    reader = transformers.AutoTokenizer if has_encoder else transformers.PreTrainedTokenizerFast
    tokenizer, outputs = reader.from_pretrained(folder), []
    for prompt in _PROMPTS:
        # GPT-2's tokenizer adds no start token, and mtf_model always reads one.
        ids = [model.config.bos_token_id] if model.config.model_type == "gpt2" else []
        ids += tokenizer(prompt).input_ids
        whole = model.generate(torch.tensor([ids]))[0].tolist()
        written = whole[1 if has_encoder else len(ids) :]
        text = tokenizer.decode(written, skip_special_tokens=True)
        outputs.append(re.sub(r"<extra_id_\d+>", "", text))  # Only some tokenizers skip these.
    return outputs


def main() -> None:
    cases = []
    for source in sorted(_FIXTURES.glob("*decoders/*")):
        has_encoder = source.parent.name == "encoder_decoders"
        own = json.loads((source / "generation_config.json").read_text())
        for name, way in _WAYS.items():
            fields = fields_for(way, own, has_encoder)
            with tempfile.TemporaryDirectory() as temporary:
                folder = shutil.copytree(source, pathlib.Path(temporary, "model"))
                (folder / "generation_config.json").write_text(json.dumps(own | fields))
                outputs = outputs_of(folder, has_encoder)
            cases.append({"kind": source.name, "way": name, "fields": fields, "outputs": outputs})
    lines = ",\n".join(map(json.dumps, cases))
    text = f'{{"prompts": {json.dumps(_PROMPTS)}, "cases": [\n{lines}\n]}}\n'
    (_FIXTURES / "generation.json").write_text(text)


if __name__ == "__main__":
    main()

"""transformers on PyTorch as a contender, in an environment of its own."""

import collections
import csv
import functools
import itertools
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
import workloads
from transformers.trainer_pt_utils import LengthGroupedSampler


class Trainer:
    """As for ours, the weights are float32, and `precision` is that of the activations."""

    def __init__(self, model: torch.nn.Module, precision: str, rate: float) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._is_narrow = precision == "bfloat16"
        self.model = model
        parameters = self.model.to(self._device).train().parameters()
        self.optimizer = transformers.Adafactor(parameters, lr=rate, relative_step=False)

    def step(self, *microbatches: Mapping[str, torch.Tensor]) -> float:
        losses = []
        for batch in microbatches:
            with torch.autocast(self._device, torch.bfloat16, enabled=self._is_narrow):
                outputs = self.model(**{name: ids.to(self._device) for name, ids in batch.items()})
            losses.append(outputs.loss / len(microbatches))
            losses[-1].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(losses).item()


def _pretrained(name: str) -> torch.nn.Module:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name)


def _rows(data: str) -> list[list[str]]:
    with open(data, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def train(name: str, precision: str) -> None:
    _repeat_steps(Trainer(_pretrained(name), precision, workloads.LEARNING_RATE))


def train_lora(name: str, precision: str) -> None:
    import peft

    rank, rate = workloads.LORA_RANK, workloads.LEARNING_RATE
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    trainer = Trainer(peft.get_peft_model(_pretrained(name), config), precision, rate)
    adapters = [each for each in trainer.model.parameters() if each.requires_grad]
    trainer.optimizer = torch.optim.AdamW(adapters, rate, fused=True)
    _repeat_steps(trainer)


def train_decoder(name: str, precision: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [tokenizer.bos_token + text for text in workloads.decoder_batch()]
    ids = tokenizer(texts, return_tensors="pt").input_ids
    trainer = Trainer(model, precision, workloads.LEARNING_RATE)
    workloads.Turns().repeat(lambda: trainer.step({"input_ids": ids, "labels": ids}))


def distil(name: str, precision: str) -> None:
    """The loss is half cross-entropy, and half the divergence from the teacher."""
    student, teacher = _pretrained(name), _pretrained(name).eval()

    def add_the_divergence(_: Any, __: Any, batch: dict[str, Any], outputs: Any) -> None:
        with torch.no_grad():
            taught = teacher(**batch).logits
        own, taught = (each.flatten(0, 1).log_softmax(-1) for each in (outputs.logits, taught))
        divergence = torch.nn.functional.kl_div(own, taught, reduction="batchmean", log_target=True)
        outputs.loss = (outputs.loss + divergence) / 2

    student.register_forward_hook(add_the_divergence, with_kwargs=True)
    _repeat_steps(Trainer(student, precision, workloads.LEARNING_RATE))


def copy(name: str, output: str) -> None:
    _pretrained(name).save_pretrained(output)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(output)


def _repeat_steps(trainer: Trainer) -> None:
    inputs, targets = (torch.tensor(ids).long() for ids in workloads.train_batch().values())
    workloads.Turns().repeat(lambda: trainer.step({"input_ids": inputs, "labels": targets}))


def finetune(name: str, precision: str, data: str, output: str) -> None:
    """Trains on batches that are grouped by length and padded only to their longest."""
    torch.manual_seed(0)
    trainer = Trainer(_pretrained(name), precision, workloads.FINETUNING_RATE)
    steps = workloads.FINETUNING_STEPS
    schedule = transformers.get_cosine_schedule_with_warmup(trainer.optimizer, 0, steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    examples = [tokenizer(text, text_target=label) for text, label in _rows(data)]
    size = workloads.FINETUNING_EXAMPLES
    sampler = LengthGroupedSampler(size, lengths=[len(each["input_ids"]) for each in examples])
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    batches = torch.utils.data.DataLoader(examples, size, sampler=sampler, collate_fn=pad)
    for batch in itertools.islice(batches, steps):
        trainer.step(batch)
        schedule.step()
    trainer.model.save_pretrained(output)


def first_step(name: str, data: str) -> None:
    """Takes one step on a batch of the train workload's shape, and tokenizes only that batch."""
    trainer = Trainer(_pretrained(name), "float32", workloads.LEARNING_RATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sides = zip(*_rows(data)[: workloads.TRAIN_ROWS], strict=True)
    inputs, targets = (
        tokenizer(list(texts), padding="max_length", max_length=length, return_tensors="pt")
        for texts, length in zip(sides, workloads.TRAIN_LENGTHS.values(), strict=True)
    )
    loss = trainer.step({**inputs, "labels": targets["input_ids"]})
    print(f"\n{workloads.FIRST_STEP}1, loss {loss}", file=sys.stderr)


def predict(name: str, file: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(pathlib.Path(file).read_text().strip(), return_tensors="pt")
    (ids,) = _pretrained(name).generate(**inputs, max_new_tokens=512)
    print(tokenizer.decode(ids, skip_special_tokens=True))


def prompts(name: str) -> None:
    """Continues prompts that follow the start token, as ours do."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    texts, count = (
        [tokenizer.bos_token + text for text in workloads.prompts()],
        workloads.PROMPT_LENGTHS["targets"],
    )

    def work() -> list[str]:
        inputs = tokenizer(texts, return_tensors="pt")
        ids = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return [text.strip() for text in tokenizer.batch_decode(ids[:, -count:])]

    workloads.Turns().repeat(work)


def call(name: str, precision: str, file: str) -> None:
    """Takes batches of 32 texts of like lengths."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    load = functools.cache(functools.partial(kind.from_pretrained, dtype=precision))

    @torch.inference_mode()
    def run(method: str, arguments: list[list[str]], keywords: dict[str, Any]) -> list[Any]:
        texts, keywords, found = sorted(*arguments, key=len), dict(keywords), []
        if "assistant_model" in keywords:
            keywords["assistant_model"] = load(keywords["assistant_model"])
        if "choices" in keywords:
            keywords |= _among(tokenizer(keywords.pop("choices")).input_ids)
        for first in range(0, len(texts), 32):
            batch = tokenizer(texts[first : first + 32], padding=True, return_tensors="pt")
            if method == "encode":
                states = load(name).get_encoder()(**batch).last_hidden_state
                mask = batch.attention_mask[..., None]
                found += [*((states * mask).sum(1) / mask.sum(1)).numpy()]
            else:
                ids = load(name).generate(**batch, **keywords)
                new = ids if has_encoder else ids[:, batch.input_ids.shape[1] :]
                found += tokenizer.batch_decode(new, skip_special_tokens=True)
        return found

    workloads.repeat_call(file, run)


def _among(choices: list[list[int]]) -> dict[str, Any]:
    """Returns the keywords that hold T5's output to one of these."""
    following = collections.defaultdict(set)
    for ids in choices:
        for length, token in enumerate(ids):
            following[0, *ids[:length]].add(token)

    def allowed(_: int, ids: torch.Tensor) -> list[int]:
        return [*following.get(tuple(ids.tolist()), [0])]

    return {"prefix_allowed_tokens_fn": allowed, "max_new_tokens": max(map(len, choices))}


if __name__ == "__main__":
    torch.set_num_threads(workloads.cores())
    training = (train, train_lora, train_decoder, distil, finetune, first_step)
    jobs = {job.__name__: job for job in (*training, copy, predict, prompts, call)}
    jobs[sys.argv[1]](*sys.argv[2:])

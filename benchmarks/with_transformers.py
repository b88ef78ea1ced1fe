"""transformers on PyTorch as a contender, in an environment of its own."""

import csv
import itertools
import sys
from collections.abc import Mapping

import torch
import transformers
import workloads
from transformers.trainer_pt_utils import LengthGroupedSampler


class Trainer:
    """As for ours, the weights are float32, and `precision` is that of the activations."""

    def __init__(self, name: str, precision: str, rate: float) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._is_narrow = precision == "bfloat16"
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        parameters = self.model.to(self._device).train().parameters()
        self.optimizer = transformers.Adafactor(parameters, lr=rate, relative_step=False)

    def step(self, batch: Mapping[str, torch.Tensor]) -> float:
        with torch.autocast(self._device, torch.bfloat16, enabled=self._is_narrow):
            loss = self.model(**{name: ids.to(self._device) for name, ids in batch.items()}).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def train(name: str, precision: str) -> None:
    trainer = Trainer(name, precision, workloads.LEARNING_RATE)
    inputs, targets = (torch.tensor(ids).long() for ids in workloads.train_batch().values())
    workloads.Turns().repeat(lambda: trainer.step({"input_ids": inputs, "labels": targets}))


def finetune(name: str, precision: str, data: str, output: str) -> None:
    """Trains on batches that are grouped by length and padded only to their longest."""
    torch.manual_seed(0)
    trainer, steps = Trainer(name, precision, workloads.FINETUNING_RATE), workloads.FINETUNING_STEPS
    schedule = transformers.get_cosine_schedule_with_warmup(trainer.optimizer, 0, steps)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with open(data, newline="", encoding="utf-8") as file:
        examples = [
            tokenizer(text, text_target=label) for text, label in list(csv.reader(file))[1:]
        ]
    size = workloads.FINETUNING_EXAMPLES
    sampler = LengthGroupedSampler(size, lengths=[len(each["input_ids"]) for each in examples])
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    batches = torch.utils.data.DataLoader(examples, size, sampler=sampler, collate_fn=pad)
    for batch in itertools.islice(batches, steps):
        trainer.step(batch)
        schedule.step()
    trainer.model.save_pretrained(output)


if __name__ == "__main__":
    torch.set_num_threads(workloads.cores())
    {"train": train, "finetune": finetune}[sys.argv[1]](*sys.argv[2:])

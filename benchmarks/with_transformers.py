"""transformers on PyTorch as a contender, in an environment of its own."""

import sys

import torch
import transformers
import workloads


def train(name: str, precision: str) -> None:
    """As for ours, the weights are float32, and `precision` is that of the activations."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(device).train()
    optimizer = transformers.Adafactor(
        model.parameters(), lr=workloads.LEARNING_RATE, relative_step=False
    )
    batch = {
        side: torch.tensor(ids, device=device).long()
        for side, ids in workloads.train_batch().items()
    }

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(input_ids=batch["inputs"], labels=batch["targets"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    workloads.Turns().repeat(step)


if __name__ == "__main__":
    torch.set_num_threads(workloads.cores())
    {"train": train}[sys.argv[1]](*sys.argv[2:])

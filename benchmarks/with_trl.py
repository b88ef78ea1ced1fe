"""TRL's SFTTrainer and DPOTrainer as contenders, in the environment of transformers.

Usage: with_trl.py sft|dpo MODEL PRECISION DATA EPOCHS RATE OUTPUT
"""

import sys

import datasets
import peft
import torch
import trl
import workloads


def main(
    method: str, name: str, precision: str, data: str, epochs: str, rate: str, output: str
) -> None:
    rank, is_dpo = workloads.LORA_RANK, method == "dpo"
    options = {
        "output_dir": output,
        "num_train_epochs": float(epochs),
        "per_device_train_batch_size": workloads.CHATS_A_STEP,
        "learning_rate": float(rate),
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "bf16": precision == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},
        # Its default recomputes every block, which would only slow down a model of this size.
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    trainer = (trl.DPOTrainer if is_dpo else trl.SFTTrainer)(
        model=name,
        args=trl.DPOConfig(**options)
        if is_dpo
        else trl.SFTConfig(assistant_only_loss=True, **options),
        train_dataset=datasets.Dataset.from_json(
            data, keep_in_memory=True, cache_dir=f"{output}-cache"
        ),
        peft_config=peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    trainer.model.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])

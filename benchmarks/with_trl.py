"""TRL's trainers as contenders, in the environment of transformers.

Usage: with_trl.py sft|dpo MODEL PRECISION DATA EPOCHS RATE SEED OUTPUT
       with_trl.py grpo MODEL PRECISION OUTPUT
"""

import sys
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import workloads


def _options(precision: str, output: str) -> dict[str, Any]:
    return {
        "output_dir": output,
        "per_device_train_batch_size": workloads.CHATS_A_STEP,
        "bf16": precision == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},
        # Its default recomputes every block, which would only slow down a model of this size.
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    }


def _adapters() -> peft.LoraConfig:
    rank = workloads.LORA_RANK
    return peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def tune(
    method: str,
    name: str,
    precision: str,
    data: str,
    epochs: str,
    rate: str,
    seed: str,
    output: str,
) -> None:
    is_dpo = method == "dpo"
    transformers.set_seed(int(seed))  # The adapters are made before the trainer sets it.
    options = {
        **_options(precision, output),
        "num_train_epochs": float(epochs),
        "learning_rate": float(rate),
        "seed": int(seed),
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    }
    trainer = (trl.DPOTrainer if is_dpo else trl.SFTTrainer)(
        model=name,
        args=trl.DPOConfig(**options)
        if is_dpo
        else trl.SFTConfig(assistant_only_loss=True, **options),
        train_dataset=datasets.Dataset.from_json(
            data, keep_in_memory=True, cache_dir=f"{output}-cache"
        ),
        peft_config=_adapters(),
    )
    trainer.train()
    trainer.model.save_pretrained(output)


def grpo(_: str, name: str, precision: str, output: str) -> None:
    turns, prompts = workloads.Turns(), workloads.GRPO_PROMPTS

    class BetweenSteps(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            turns.end([logs["completions/mean_length"], logs["frac_reward_zero_std"]])
            turns.begin()

    trainer = trl.GRPOTrainer(
        model=name,
        reward_funcs=workloads.length_reward,
        args=trl.GRPOConfig(
            **_options(precision, output),
            max_steps=10**6,
            logging_steps=1,
            disable_tqdm=True,
            learning_rate=workloads.GRPO_RATE,
            num_generations=workloads.GROUP_SIZE,
            gradient_accumulation_steps=len(prompts),
            max_completion_length=workloads.GRPO_TOKENS,
            generation_kwargs={"min_new_tokens": workloads.GRPO_TOKENS},
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=_adapters(),
        callbacks=[BetweenSteps()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    turns.begin()
    trainer.train()


if __name__ == "__main__":
    (grpo if sys.argv[1] == "grpo" else tune)(*sys.argv[1:])

"""A tiny language model, built from a configuration, and a Trainer for it."""

import torch
import transformers

from stepring.adapters.transformers import StepringCallback


def samples(count):
    tokens = torch.randint(16, (count, 4), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def make_trainer(*callbacks, batches=4, data=None, kind=transformers.Trainer, **arguments):
    """One sample is one batch. Dropout is on, so a stray random draw would change the weights."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(**defaults | arguments),
        train_dataset=samples(batches) if data is None else data,
        eval_dataset=samples(2),
        callbacks=list(callbacks),
    )


if __name__ == "__main__":
    make_trainer(StepringCallback(), save_strategy="epoch", ddp_backend="gloo").train()
    torch.distributed.destroy_process_group()

"""A tiny GPT-2 under the `Trainer` of `transformers`. The model is built from a config, so nothing is downloaded.

Nothing here is written for the tests: it has dropout, the default schedule, and the flags of `TrainingArguments`.
"""

from dataclasses import dataclass

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

VOCABULARY, SEQUENCES, LENGTH = 128, 256, 16


@dataclass
class ModelArguments:
    dropout: float = 0.1


def main() -> None:
    model_args, args = HfArgumentParser([ModelArguments, TrainingArguments]).parse_args_into_dataclasses()
    set_seed(args.seed)
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], model_args.dropout)
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=32, n_layer=2, n_head=4, **dropout, **special_tokens
    )
    sequences = torch.randint(VOCABULARY, (SEQUENCES, LENGTH))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    trainer = Trainer(model=GPT2LMHeadModel(config), args=args, train_dataset=samples)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)


if __name__ == "__main__":
    main()

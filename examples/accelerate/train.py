"""A tiny Llama from `transformers` under Accelerate. The model is built from a config, so nothing is downloaded."""

import argparse

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, get_linear_schedule_with_warmup

STEPS = 6
SEQUENCES_PER_STEP = 8
CONFIG = LlamaConfig(
    vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, use_cache=False
)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--no-split-batches", action="store_true", help="as Accelerate does by default")
    parser.add_argument("--state", metavar="DIR", help="where to save when pausing, and to load when resuming")
    parser.add_argument("--pause-at", type=int, metavar="STEP")
    parser.add_argument("--resume-from", type=int, default=0, metavar="STEP")
    args = parser.parse_args()

    batching = DataLoaderConfiguration(split_batches=not args.no_split_batches)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=batching)
    batch_size = SEQUENCES_PER_STEP // (1 if batching.split_batches else accelerator.num_processes)

    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    counting = (
        torch.randint(CONFIG.vocab_size, (STEPS * SEQUENCES_PER_STEP, 1)) + torch.arange(16)
    ) % CONFIG.vocab_size
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=2, num_training_steps=STEPS)
    model, optimizer, loader, schedule = accelerator.prepare(
        model, optimizer, DataLoader(counting, batch_size=batch_size), schedule
    )

    if args.resume_from:
        accelerator.load_state(args.state)
        loader = accelerator.skip_first_batches(loader, args.resume_from)

    for step, tokens in enumerate(loader, args.resume_from + 1):
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}  loss {loss.item():.4f}")
        if step == args.pause_at:
            accelerator.save_state(args.state)
            break
    accelerator.end_training()


if __name__ == "__main__":
    main()

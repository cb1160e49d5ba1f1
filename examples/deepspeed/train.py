"""A small classifier under DeepSpeed ZeRO, or in plain PyTorch without --stage."""

import argparse

import torch
from torch import nn

STEPS = 4
SAMPLES_PER_STEP = 16
MICROBATCHES = 2
MAX_NORM = 0.2


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.randn(SAMPLES_PER_STEP, 9, generator=torch.Generator().manual_seed(step))
    return points, points[:, :3].argmax(1)


def train_plainly(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for step in range(STEPS):
        points, labels = batch(step)
        nn.functional.cross_entropy(model(points), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()


def train_with_zero(model: nn.Module, optimizer: torch.optim.Optimizer, stage: int) -> None:
    import deepspeed

    # On CPU ranks, DeepSpeed would first spend minutes building its shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_batch_size": SAMPLES_PER_STEP,
        "gradient_accumulation_steps": MICROBATCHES,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(STEPS):
        own = [tensor.chunk(engine.world_size)[engine.global_rank].to(engine.device) for tensor in batch(step)]
        for points, labels in zip(*(tensor.chunk(MICROBATCHES) for tensor in own), strict=True):
            engine.backward(nn.functional.cross_entropy(engine(points), labels))
            engine.step()
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stage", type=int, choices=[1, 2, 3])
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 21), nn.Tanh(), nn.Linear(21, 15), nn.LayerNorm(15), nn.Linear(15, 3))
    model[0].bias.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    if args.stage:
        train_with_zero(model, optimizer, args.stage)
    else:
        train_plainly(model, optimizer)


if __name__ == "__main__":
    main()

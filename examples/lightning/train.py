"""An autoencoder under Lightning's DDP strategy: two epochs of four steps."""

import argparse
import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

SAMPLES = 64
SAMPLES_PER_STEP = 16


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(24, 8), nn.Tanh())
        self.decoder = nn.Linear(8, 24)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        # Lightning adds the DistributedSampler.
        samples = torch.randn(SAMPLES, 24, generator=torch.Generator().manual_seed(1))
        return DataLoader(samples, batch_size=SAMPLES_PER_STEP // self.trainer.world_size, shuffle=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--max-epochs", type=int, default=2)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--save-to", metavar="FILE")
    parser.add_argument("--ckpt-path", metavar="FILE", help="resume from this checkpoint")
    args = parser.parse_args()

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=args.max_epochs,
        max_steps=args.max_steps,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(), ckpt_path=args.ckpt_path)
    if args.save_to:
        trainer.save_checkpoint(args.save_to)


if __name__ == "__main__":
    main()

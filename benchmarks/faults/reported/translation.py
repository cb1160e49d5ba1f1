"""An encoder and a decoder on padded pairs of sentences."""

import torch
import torch.distributed as dist
from common import loader_for, start
from torch import nn

VOCABULARY, WIDTH, LENGTH = 50, 16, 14


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, source, target):
        future = torch.ones(target.size(1), target.size(1), dtype=torch.bool).triu(1)
        embedded = [self.words(ids) + self.positions[: ids.size(1)] for ids in (source, target)]
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        return self.head(self.transformer(*embedded, tgt_mask=future, **masks))


def sentences():
    return torch.randint(1, VOCABULARY, (256, LENGTH)) * (torch.arange(LENGTH) < torch.randint(5, LENGTH, (256, 1)))


args = start()
loader = loader_for(args, sentences(), sentences())
model = nn.parallel.DistributedDataParallel(Translator())
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for source, target in loader:
        inputs, labels = target[:, :-1], target[:, 1:]
        weights = (labels != 0).float()
        count = weights.sum()
        dist.all_reduce(count)
        losses = nn.functional.cross_entropy(model(source, inputs).transpose(1, 2), labels, reduction="none")
        ((losses * weights).sum() * dist.get_world_size() / count).backward()
        optimizer.step()
        optimizer.zero_grad()

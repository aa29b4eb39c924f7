"""Train a small transformer with DistributedDataParallel. Nothing here knows of fakehccl.

    fakehccl run -n 8 examples/torch_transformer.py
    fakehccl run -n 4 --backend mpi examples/torch_transformer.py
    torchrun --nproc-per-node 4 examples/torch_transformer.py

The ranks share one global batch, so any number of them that divides it prints the same losses.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, WIDTH, LENGTH, BATCH, STEPS = 256, 64, 16, 64, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def train(model, rank=0, size=1):
    """Learn to count upwards. Yields each step's loss on this rank's part of the batch."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(STEPS):
        starts = torch.arange(BATCH).unsqueeze(1) * 7 + step
        text = ((starts + torch.arange(LENGTH + 1)) % VOCABULARY).chunk(size)[rank]
        loss = nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if BATCH % size:
        raise SystemExit(f"{size} ranks cannot share a batch of {BATCH} equally")
    torch.manual_seed(0)
    model = DistributedDataParallel(Transformer())
    for step, loss in enumerate(train(model, rank, size)):
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step}: loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Lightning starts the ranks itself, and brings the trained weight back to this process."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader


class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, number):
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


if __name__ == "__main__":
    model = Mean()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=2, barebones=True
    )
    trainer.fit(model, DataLoader(torch.tensor([1.0, 2.0, 4.0, 9.0]), 2))
    print(model.weight.item())

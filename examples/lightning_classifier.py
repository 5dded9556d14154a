"""Trains a ResNet-20 with Lightning, on scikit-learn's digits or on MNIST or CIFAR-10 files."""

import argparse

import image_data
import lightning
import torch
from image_models import resnet20
from torch.utils.data import DataLoader

from gossip_mpi.lightning import GossipStrategy


class Classifier(lightning.LightningModule):
    def __init__(self, shape, classes):
        super().__init__()
        self.save_hyperparameters()
        self.network = resnet20(shape, classes)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        right = self.network(images).argmax(1) == labels
        self.log("accuracy", 100 * right.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def ingredients(directory=None):
    """The arguments of `Trainer.fit`. None of them is particular to gossip."""
    lightning.seed_everything(0, verbose=False)
    train, test = image_data.load(directory)
    model = Classifier(tuple(train[0][0].shape), int(train.labels.max()) + 1)
    return model, DataLoader(train, 32, shuffle=True), DataLoader(test, 256)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with MNIST or CIFAR-10; by default, the digits")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--out", default="results/lightning", help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    given = parser.parse_args()

    trainer = lightning.Trainer(
        strategy=GossipStrategy(), max_epochs=given.epochs, default_root_dir=given.out
    )
    try:
        trainer.fit(*ingredients(given.data), ckpt_path=given.resume)
    except image_data.DataError as error:
        parser.exit(1, f"{error}\n")
    trainer.print(f"Test accuracy: {trainer.callback_metrics['accuracy']:.2f}%")

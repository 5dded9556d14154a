"""GossipStrategy."""

import shutil

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import gossip_mpi as gm
from gossip_mpi.lightning import GossipStrategy
from tests.frameworks import common
from tests.frameworks.common import COUNT, DATA, MIX, Net, Stream, close, flat, loss_of

pytestmark = common.ON_TWO_RANKS


class Module(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.net, self.losses = Net(**options), []
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = self.net(batch["index"])["loss"] * batch.get("noise", 1)
        self.log("train", loss, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch):
        self.log("loss", self.net(batch["index"])["loss"], batch_size=len(batch["index"]))
        self.seen.update(len(batch["index"]))
        self.log("seen", self.seen)
        if gm.rank() == 0:
            self.log("only on rank 0", 7.0, batch_size=1)

    def predict_step(self, batch):
        return batch["index"]

    def on_validation_end(self):
        self.losses.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        optimizer = common.sgd(self)
        return [optimizer], [{"scheduler": common.halving(optimizer), "interval": "step"}]


def build(method=None, callbacks=(), **options):
    usual = {"max_epochs": 2, "logger": False, "enable_progress_bar": False}
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    quiet = {"enable_model_summary": False, "enable_checkpointing": saves}
    strategy = GossipStrategy(**{"gossip": MIX} if method is None else method)
    return lightning.Trainer(strategy=strategy, callbacks=[*callbacks], **usual | quiet | options)


@pytest.mark.parametrize("source", ["indexed", "stream", "sharded"])
def test_it_follows_the_recursion_and_shows_the_mean(shared_path, capsys, source):
    loader = {
        "indexed": DataLoader(DATA, 2, sampler=SubsetRandomSampler(range(COUNT))),
        "stream": DataLoader(Stream(shuffle=True), 2),
        "sharded": DataLoader(DATA, 2, sampler=gm.data.ShardSampler(DATA)),
    }[source]
    held_out = DataLoader(Stream(18) if source == "stream" else DATA[:18], 4)
    saving = ModelCheckpoint(shared_path, "{epoch}", save_top_k=-1)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "enable_progress_bar": True}
    trainer = build(callbacks=[saving], **options)
    trainer.fit(module := Module(seed=gm.rank()), loader, held_out)

    assert common.epochs_seen(module.net, 2) == [[*range(COUNT)]] * 2
    assert module.net.batches[:6] != module.net.batches[6:]
    means = common.reference(module.net.batches, accumulate=2, clip=0.5)
    close(module.losses[1:], [loss_of(mean, 18) for mean in means[2::3]])
    assert trainer.callback_metrics["seen"] == 18
    assert len(set(gm.allgather_object(trainer.callback_metrics["train_epoch"].item()))) == 1
    close(flat(Module.load_from_checkpoint(shared_path / "epoch=0.ckpt")), flat(means[2]))
    close(flat(module), flat(means[-1]))
    assert ("Epoch" in capsys.readouterr().out) == (gm.rank() == 0)
    predicted = gm.allgather(torch.cat(trainer.predict(module, held_out)))
    assert sorted(torch.cat(predicted).tolist()) == [*range(18)]


def test_streams_that_are_uneven_or_already_split(caplog):
    build(max_epochs=1).fit(module := Module(), DataLoader(Stream(10), 2))
    assert common.epochs_seen(module.net, 1) == [[0, 0, 1, 1, *range(2, 10)]]

    class Split(Stream):
        def __iter__(self):
            return iter(DATA[gm.rank() :: 2])

    build(max_epochs=1).fit(module := Module(), DataLoader(Split(), 2))
    assert common.epochs_seen(module.net, 1) == [[*range(COUNT)]]
    assert caplog.text.count("takes it as split") == (gm.rank() == 0)


def augmented(samples):
    return default_collate(samples) | {"noise": torch.rand(())}


@pytest.mark.parametrize(
    ("method", "source"), [({}, "indexed"), (None, "stream"), (None, "stateful")]
)
def test_it_resumes_bit_for_bit(shared_path, method, source):
    def train(callbacks=(), resume=None, seed=0):
        loader = {
            "indexed": DataLoader(DATA, 2, shuffle=True, collate_fn=augmented),
            "stream": DataLoader(Stream(shuffle=True), 2, collate_fn=augmented),
            "stateful": StatefulDataLoader(DATA, 2, sampler=DistributedSampler(DATA)),
        }[source]
        module = Module(noisy=True, seed=seed)
        trainer = build(method, callbacks, max_epochs=3)
        trainer.fit(module, loader, DataLoader(DATA[:4], 2), ckpt_path=resume)
        return module.net

    steps = ModelCheckpoint(shared_path, "{step}", save_top_k=-1, every_n_train_steps=10)
    whole = train([steps, ModelCheckpoint(shared_path, "{epoch}", save_top_k=-1)])
    for name, batches in [("step=10", 10), ("epoch=1", 12)]:
        resumed = train(resume=shared_path / f"{name}.ckpt", seed=5)
        common.assert_resumed(resumed, whole, batches)


def test_early_stopping_plateaus_and_the_best_model(shared_path, caplog):
    class Plateau(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    # The highest loss counts as the best, so that the first epoch wins.
    best = ModelCheckpoint(shared_path, "best", monitor="loss", mode="max")
    last = ModelCheckpoint(shared_path, "{epoch}", save_last=True)
    trainer = build(None, [best, last, EarlyStopping("loss", patience=2, mode="max")], max_epochs=9)
    trainer.fit(module := Plateau(), loader := DataLoader(DATA, 2), loader)
    assert (trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]) == (3, 0.0025)
    (result,) = trainer.validate(dataloaders=loader, ckpt_path="best", verbose=False)
    close([result["loss"], loss_of(module.net)], [module.losses[1]] * 2)
    parts = sorted(part.parent.name for part in shared_path.glob("*/*"))
    assert parts == [f"{name}.ckpt.ranks" for name in ("best", "epoch=2", "last") for _ in range(2)]

    gm.barrier()
    if gm.rank() == 0:
        shutil.rmtree(shared_path / "last.ckpt.ranks")
    path = shared_path / "last.ckpt"
    build(max_epochs=4).fit(resumed := Plateau(), loader, loader, ckpt_path=path)
    close(loss_of((mean := Module.load_from_checkpoint(path)).net), module.losses[3])
    assert torch.equal(resumed.net.trail[0], flat(mean))
    assert ("lacks the part of rank 0" in caplog.text) == (gm.rank() == 0)


def test_an_overflow_or_a_dropped_batch_on_one_rank_skips_no_step():
    class Overflowing(Module):
        def training_step(self, batch):
            overflows = (gm.rank(), self.global_step) == (1, 2)
            return super().training_step(batch) * (torch.inf if overflows else 1)

        def on_after_backward(self):
            if (gm.rank(), self.global_step) == (0, 4):
                self.zero_grad()

    precision = MixedPrecision("16-mixed", "cpu")
    # The scaler is what counts here, and the reference is in float32.
    precision.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
    trainer = build(plugins=precision, gradient_clip_val=0.5, max_epochs=1)
    trainer.fit(module := Overflowing(), DataLoader(DATA, 2))
    means = common.reference(module.net.batches, clip=0.5, idle=[(1, 2), (0, 4)])
    close(flat(module), flat(means[-1]))


def test_two_optimizers():
    class Pair(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.automatic_optimization = torch.nn.ModuleList([Net(), Net()]), False

        def training_step(self, batch):
            for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(net(batch["index"])["loss"])
                    optimizer.step()

        def configure_optimizers(self):
            return [*map(common.sgd, self.nets)]

    build(max_epochs=1).fit(module := Pair(), DataLoader(DATA, 2))
    for net in module.nets:
        close(flat(net), flat(common.reference(net.batches, halve_every=99)[-1]))


def test_no_gradient_travels():
    with common.sending_less_than(common.FOUR_MODELS):
        trainer = build({"gossip": common.RARELY}, gradient_clip_val=1e-3)
        trainer.fit(Module(width=common.WIDE), DataLoader(DATA, 2))


def test_without_the_adapter():
    class Wrapped(Module):
        def configure_optimizers(self):
            return MIX(common.sgd(self))

    trainer = lightning.Trainer(barebones=True, max_epochs=1, devices=1)
    with pytest.raises(gm.GossipError, match=r"same batches.*GossipStrategy"):
        trainer.fit(Wrapped(), DataLoader(DATA, 2))
    build(max_epochs=1).fit(module := Wrapped(), DataLoader(DATA, 2))
    close(flat(module), flat(common.reference(module.net.batches, halve_every=99)[-1]))

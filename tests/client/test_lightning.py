"""A Lightning fit that goes on from a checkpoint trains on just what those weights have not seen."""

from contextlib import suppress

import numpy as np
import pytest

import shmfeed

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
callbacks = pytest.importorskip("lightning.pytorch.callbacks")
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:Be aware", "ignore:Checkpoint directory")]

STEPS, EPOCHS = 3, 3
PIPELINES = {
    "rows": shmfeed.Pipeline(np.arange(2.0 * STEPS), 2, shuffle=True),
    "generator": shmfeed.Pipeline(
        shmfeed.generator(lambda: (shmfeed.rng().random(2) for _ in range(STEPS))), shuffle=False
    ),
}


class Recording(lightning.LightningModule):
    """Its record of epochs and batches goes into each checkpoint."""

    def __init__(self, fails_at=None, fails_in="step", reads_length=False):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
        self.failure, self.reads_length = (fails_at, fails_in), reads_length

    def fail_if_due(self, place):
        if self.failure == (self.global_step, place):
            raise InterruptedError

    def on_after_batch_transfer(self, batch, _):
        self.fail_if_due("transfer")
        return batch

    def training_step(self, batch):
        self.fail_if_due("step")
        self.seen.append((self.current_epoch, batch.tolist()))
        return self.weight * batch.sum()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = list(self.seen)

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]

    def configure_optimizers(self):
        # This makes Lightning set up its loaders before it has restored its loops.
        assert not self.reads_length or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, loader, checkpoint=None, saver=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"max_epochs": EPOCHS, "callbacks": saver, "enable_checkpointing": bool(saver)}
    with suppress(InterruptedError):
        lightning.Trainer(accelerator="cpu", **quiet, **options).fit(model, loader, ckpt_path=checkpoint)
    return model.seen


def each_step(folder):
    return callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def uninterrupted(feed):
    return [(epoch, batch.tolist()) for epoch in range(EPOCHS) for batch in feed.epoch(epoch)]


@pytest.fixture(params=PIPELINES)
def new_feed(request):
    with shmfeed.start(PIPELINES[request.param], workers=1, name="lightning"):
        yield lambda: shmfeed.connect("lightning")


@pytest.mark.parametrize("place", ["step", "transfer"])
def test_the_batch_of_a_step_that_raised_is_trained_on_after_the_resume(tmp_path, new_feed, place):
    for step in range(1, STEPS + 2):
        folder = tmp_path / str(step)
        with new_feed() as feed:
            saver = callbacks.ModelCheckpoint(folder, "failed", save_on_exception=True, every_n_train_steps=100)
            fit(Recording(step, place), feed.torch(), saver=saver)
        with new_feed() as feed:
            assert fit(Recording(), feed.torch(), folder / "failed.ckpt", each_step(folder)) == uninterrupted(feed)
            # The checkpoints of the run that resumed are right too.
            for later in (2 * STEPS - 1, 2 * STEPS):
                assert fit(Recording(), feed.torch(), folder / f"step={later}.ckpt") == uninterrupted(feed), step


@pytest.mark.parametrize("reads_length", [False, True])
def test_the_same_feed_goes_back_to_any_checkpoint(tmp_path, new_feed, reads_length):
    with new_feed() as feed:
        savers = [each_step(tmp_path), callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        assert fit(Recording(reads_length=reads_length), feed.torch(), saver=savers) == uninterrupted(feed)
        for name in ["epoch=1", "epoch=0", *(f"step={step}" for step in range(1, 2 * STEPS))]:
            seen = fit(Recording(reads_length=reads_length), feed.torch(), tmp_path / f"{name}.ckpt")
            assert seen == uninterrupted(feed), name


def test_a_look_at_the_feed_in_a_hook_changes_neither_training_nor_its_checkpoints(tmp_path, new_feed):
    with new_feed() as feed:
        model = Recording()
        model.on_train_batch_start = lambda *_: next(iter(feed)) is None
        assert fit(model, feed.torch(), saver=each_step(tmp_path)) == uninterrupted(feed)
        assert fit(Recording(), feed.torch(), tmp_path / "step=4.ckpt") == uninterrupted(feed)


def test_an_epoch_that_max_steps_broke_off_is_finished(tmp_path, new_feed):
    with new_feed() as feed:
        model = Recording()
        model.on_train_end = lambda: model.trainer.save_checkpoint(tmp_path / "stopped.ckpt")
        fit(model, feed.torch(), max_steps=1)
        seen = fit(Recording(), feed.torch(), tmp_path / "stopped.ckpt", max_steps=2 * STEPS)
        # Lightning counts the broken epoch twice, and the feed follows its numbers.
        assert [batch for _, batch in seen] == [batch for epoch, batch in uninterrupted(feed) if epoch != 1]


def test_batches_whose_gradients_were_only_accumulated_are_trained_on_after_the_resume(tmp_path, new_feed):
    class Summing(Recording):
        def training_step(self, batch, batch_idx):
            if self.failure[0] == STEPS * self.current_epoch + batch_idx:
                raise InterruptedError
            return self.weight * batch.sum()

    for step in (1, 2, 4):
        model, folder = Summing(), tmp_path / str(step)
        with new_feed() as feed:
            saver = callbacks.OnExceptionCheckpoint(folder, "failed")
            fit(Summing(step, "nowhere"), feed.torch(), saver=saver, accumulate_grad_batches=2, default_root_dir=folder)
            fit(model, feed.torch(), folder / "failed.ckpt", accumulate_grad_batches=2)
            total = sum(sum(batch) for _, batch in uninterrupted(feed))
        assert model.weight.item() == pytest.approx(1 - 0.1 * total / 2, abs=1e-5), step


def test_overfit_batches_are_the_same_in_each_epoch(new_feed):
    with new_feed() as feed:
        first_two = [batch for _, batch in uninterrupted(feed)[:2]]
        assert [batch for _, batch in fit(Recording(), feed.torch(), overfit_batches=2)] == first_two * EPOCHS


def test_loaders_of_different_lengths_resume_together(tmp_path):
    class Joining(Recording):
        def training_step(self, batch):
            return super().training_step(torch.cat(batch))

    longer = shmfeed.Pipeline(np.arange(10.0), 2, shuffle=True)
    with shmfeed.start(PIPELINES["rows"], workers=1) as short, shmfeed.start(longer, workers=1) as long:
        expected = fit(Joining(), [short.torch(), long.torch()], saver=each_step(tmp_path))
        for step in range(1, 10):
            assert fit(Joining(), [short.torch(), long.torch()], tmp_path / f"step={step}.ckpt") == expected, step

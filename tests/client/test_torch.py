"""`feed.torch()`. The "meta" device stands in for an accelerator."""

import gc
import threading
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import shmfeed

torch = pytest.importorskip("torch")
torch_tensors = pytest.importorskip("shmfeed.client.torch_tensors")
pytestmark = pytest.mark.heavy


def start(source, batch_size=4, **options):
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, **{"shuffle": True, **options}), workers=2)


@pytest.fixture(params=[None, "meta"])
def device(request, monkeypatch):
    """A meta tensor has no values, so a copy to that device is made a real copy here."""
    to = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        lambda self, *a, **k: self.clone() if a == (torch.device("meta"),) else to(self, *a, **k),
    )
    return request.param


def values(batches):
    return [batch.tolist() for batch in batches]


def test_tensors_lie_in_the_arena_and_never_change_while_held():
    rows = np.arange(64, dtype="f4")[:, None].repeat(1 << 14, 1)
    with start(rows) as feed:
        held = next(iter(feed.torch()))
        before = held.clone()
        spans = [m.addr.split("-") for m in psutil.Process().memory_maps(False) if "arena" in m.path]
        assert any(int(low, 16) <= held.data_ptr() < int(high, 16) for low, high in spans)
        for _ in range(3):
            assert sorted(row[0].item() for batch in feed.torch() for row in batch) == list(range(64))
    assert torch.equal(held, before)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_structure_and_types_are_kept_and_text_becomes_a_list(device):
    def fields(x):
        record = np.zeros(len(x), [("a", "u1"), ("b", "f8")])
        return {"x": x.astype(">f4"), "text": x.astype(str), "when": x.astype("M8[s]"), "record": record}, 7

    with start(np.arange(6), shuffle=False, map_batch=fields) as feed:
        loader = feed.torch(device)
        _, (last, seven) = loader
        assert len(loader) == 2 and last["text"] == ["4", "5"]
    tensors = last["x"], last["when"], last["record"]["b"], seven
    assert [t.dtype for t in tensors] == [torch.float32, torch.int64, torch.float64, torch.int64]
    assert [t.shape for t in tensors] == [(2,), (2,), (2,), ()]
    assert {t.device.type for t in tensors} == {device}


def test_a_wrong_device_or_type_is_a_usage_error():
    with start(np.ones(4, np.clongdouble)) as feed:
        with pytest.raises(shmfeed.UsageError, match="no torch device"):
            feed.torch("gpu")
        with pytest.raises(shmfeed.UsageError, match="map_batch"):
            list(feed.torch())


def test_the_position_is_that_of_the_last_batch_handed_out(device):
    with start(np.arange(22)) as plain, start(np.arange(22)) as feed:
        loader = feed.torch(device)
        for _ in range(2):
            for tensor, array in zip(loader, plain, strict=True):
                assert tensor.tolist() == array.tolist() and loader.state_dict() == plain.state_dict()
        assert values(islice(loader, 3)) == values(feed.epoch(2))[:3]
        saved = loader.state_dict()
        assert values(loader) == values(feed.epoch(3))
        loader.load_state_dict(saved)
        assert values(loader) == values(feed.epoch(2, start=3))


@pytest.mark.parametrize("generated", [False, True])
def test_a_lone_peek_moves_nothing(device, generated):
    source = shmfeed.generator(lambda: (shmfeed.rng().random(4) for _ in range(5)))
    with start(source, None, shuffle=False) if generated else start(np.arange(20)) as feed:
        loader = feed.torch(device)
        first = next(iter(loader))
        passes = values(loader), values(loader)
        assert loader and first.tolist() == passes[0][0] != passes[1][0]
        assert passes == (values(feed.epoch(0)), values(feed.epoch(1)))


def test_an_error_comes_after_the_good_batches_before_it(device):
    with start(np.arange(20), shuffle=False, map_batch=lambda x: x if x[0] != 12 else 1 / 0) as feed:
        batches = iter(feed.torch(device))
        assert values(islice(batches, 3))[-1] == [8, 9, 10, 11]
        with pytest.raises(shmfeed.UserCodeError, match="ZeroDivisionError"):
            next(batches)
        assert feed.state_dict()["position"] == 12


def test_the_next_batch_is_copied_during_a_step_and_keeps_its_region_until_then(monkeypatch):
    copying, go_on = threading.Event(), threading.Event()

    def slow_copy(tensor, _):
        if tensor[0, 0] == 8:
            copying.set()
            go_on.wait(60)
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", slow_copy)
    rows = np.arange(64, dtype="f4")[:, None].repeat(1 << 16, 1)
    with start(rows, shuffle=False) as feed:
        batches = iter(feed.torch("meta"))
        next(batches), next(batches)
        assert copying.wait(60)
        # These would take over the region, if it had been given back.
        gc.collect()
        for epoch in range(1, 4):
            assert sum(map(len, feed.epoch(epoch, start=3))) == 52
        go_on.set()
        np.testing.assert_array_equal(next(batches), rows[8:12])
        batches.close()
    assert not any(thread.name.startswith("shmfeed-copy") for thread in threading.enumerate())


def test_the_copy_thread_chooses_its_device_before_it_enters_a_stream(monkeypatch):
    calls = []

    def noting(name, result=None):
        return lambda argument: calls.append((name, threading.current_thread().name, argument)) or result

    module = SimpleNamespace(Stream=id, set_device=noting("set_device"), stream=noting("stream", nullcontext()))
    monkeypatch.setattr(torch_tensors, "STREAMED", ("meta",))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    copier = torch_tensors.Copier(torch.device("meta"))
    with copier.thread:
        copier.start(np.zeros(2)).result()
    assert calls[0] == ("set_device", "shmfeed-copy_0", torch.device("meta")) and calls[1][0] == "stream"


def test_it_has_what_scripts_read_of_a_dataloader():
    dataset = torch.utils.data.TensorDataset(torch.arange(23))
    with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(dataset), 4, shuffle=True), rank=1, world_size=2) as feed:
        loader = feed.torch()
        assert isinstance(loader, torch.utils.data.DataLoader) and not isinstance(feed, torch.utils.data.DataLoader)
        assert loader.dataset is dataset and (loader.batch_size, loader.drop_last) == (4, False)
        assert len(loader.batch_sampler) == len(loader) == 3 and loader.batch_sampler.batch_size == 4
        assert len(loader.sampler) == sum(len(ids) for (ids,) in loader) == 11
        assert (loader.sampler.rank, loader.sampler.num_replicas) == (1, 2)
    with start(np.arange(23), order=lambda epoch, rng: range(9), shuffle=None) as feed:
        assert len(feed.torch().sampler) == 9 and len(feed.torch().dataset) == 23


def test_a_generator_has_a_dataset_with_no_false_length():
    def batches():
        return (np.arange(3) for _ in range(8))

    with start(shmfeed.generator(batches), shuffle=False) as feed, pytest.raises(TypeError):
        len(feed.torch().dataset)
    with start(shmfeed.generator(batches, steps=5), shuffle=False) as feed:
        assert len(feed.torch().dataset) == sum(map(len, feed.torch())) == 20


def test_set_epoch_chooses_the_next_pass_and_keeps_a_loaded_step():
    with shmfeed.start(shmfeed.Pipeline(np.arange(40), 4, shuffle=True), workers=0, rank=0, world_size=2) as feed:
        loader = feed.torch()
        # Passes that are left unfinished need it, with several ranks.
        for epoch, owner in [(5, loader), (2, loader.sampler), (2, loader.batch_sampler.sampler), (3, loader)]:
            owner.set_epoch(epoch)
            assert values(islice(loader, 2)) == values(feed.epoch(epoch))[:2]
        loader.load_state_dict(loader.state_dict())
        loader.set_epoch(3)
        assert values(loader) == values(feed.epoch(3, start=2)) and values(loader) == values(feed.epoch(4))
        with pytest.raises(shmfeed.UsageError, match="whole number"):
            loader.set_epoch(-1)


def test_a_dataloader_made_from_its_attributes_raises():
    with start(np.arange(8)) as feed:
        loader = feed.torch()
        for rebuilt in (
            torch.utils.data.DataLoader(loader.dataset, 4, collate_fn=loader.collate_fn),
            torch.utils.data.DataLoader(loader.dataset, 4, sampler=loader.sampler),
            torch.utils.data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler),
            torch.utils.data.DataLoader(loader),
        ):
            with pytest.raises(shmfeed.UsageError, match="DataLoader"):
                list(rebuilt)


def test_lightning_predicts_from_the_feed_itself():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def forward(self, batch):
            return batch

    with start(np.arange(6), shuffle=False, map_batch=lambda x: -x) as feed:
        predicted = lightning.Trainer(accelerator="cpu", logger=False).predict(Model(), feed.torch())
    assert values(predicted) == [[0, -1, -2, -3], [-4, -5]]


def test_lightning_trains_on_every_row_once_an_epoch_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    seen, validated = [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch["id"].tolist())
            return (self.weight * batch["id"]).mean()

        def validation_step(self, batch):
            validated.extend(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **limits):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8)
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=saver, **limits)
        with start({"id": np.arange(22)}) as feed, start(np.arange(10), shuffle=False) as val:
            trainer.fit(Model(), feed.torch(), val.torch(), ckpt_path=checkpoint)
            return [batch["id"].tolist() for epoch in range(3) for batch in feed.epoch(epoch)]

    expected = fit(max_steps=8)
    assert seen == expected[:8]
    fit(tmp_path / "step=8.ckpt", max_epochs=3)
    assert seen == expected and validated[-10:] == list(range(10))


@pytest.mark.parametrize("every", [1, None], ids=["each step", "each epoch"])
def test_lightning_resumes_a_generator_of_unknown_length_from_any_checkpoint(tmp_path, every):
    lightning = pytest.importorskip("lightning")
    source = shmfeed.generator(lambda: (shmfeed.rng().random(2) for _ in range(3)))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **options):
        trainer, model = lightning.Trainer(accelerator="cpu", logger=False, max_epochs=3, **options), Model()
        with start(source, None, shuffle=False) as feed:
            trainer.fit(model, feed.torch(), ckpt_path=checkpoint)
            assert model.seen == [step for epoch in range(3) for step in values(feed.epoch(epoch))][-len(model.seen) :]
        return len(model.seen)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=every, save_top_k=-1)
    assert fit(callbacks=saver) == 9
    for step in range(1, 7) if every else (3, 6):
        assert fit(tmp_path / f"step={step}.ckpt", enable_checkpointing=False) == 9 - step


def test_a_dropped_batch_is_released_without_the_garbage_collector():
    gc.disable()
    try:
        with start(np.zeros((400, 1 << 16), "u1")) as feed:
            assert sum(map(len, feed.torch())) == 400
            feed._core.supplier.connection.leases.collect()
            assert len(feed._core.supplier.connection.leases._out) <= 1
    finally:
        gc.enable()

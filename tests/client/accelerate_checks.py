"""Checks of accelerate and transformers' Trainer. `test_accelerate.py` runs each in every process of a group."""

import gc
import json
import math
import os
import re
import sys
import traceback
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

import shmfeed

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# With two ranks, the last batches have 4 and 3 rows.
ROWS = 23 if WORLD == 1 else 39


def start(source=ROWS, batch_size=4, *, rank="auto", workers=0, **options):
    source = np.arange(source) if isinstance(source, int) else source
    pipeline = shmfeed.Pipeline(source, batch_size, **{"shuffle": True, **options})
    return shmfeed.start(pipeline, workers=workers, rank=rank)


def rows(batches):
    return [batch.tolist() for batch in batches]


def epochs(*numbers):
    with start() as feed:
        return [batch for epoch in numbers for batch in rows(feed.epoch(epoch))]


def new_accelerator(**options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def of_unknown_length():
    """Its epochs have 5, 6 and 7 batches, and so on."""

    def batches():
        for _ in range(5 + shmfeed.epoch() % 3):
            yield {"x": shmfeed.rng().random((4, 1), "f4")}

    return start(shmfeed.generator(batches), None, shuffle=False)


def syncs(accelerator, model, loader):
    synced = []
    for _ in loader:
        with accelerator.accumulate(model):
            synced.append(accelerator.sync_gradients)
    return synced


# ---- accelerate


def check_accumulation_ends_with_each_epoch_as_with_a_dataloader():
    accelerator, model = new_accelerator(gradient_accumulation_steps=4), torch.nn.Linear(1, 1)
    with start(workers=1) as feed:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, _, ours, theirs = accelerator.prepare(model, optimizer, feed.torch(), DataLoader(range(ROWS), 4))
        assert len(ours) == len(theirs) and ours.total_batch_size == theirs.total_batch_size
        for skipped in (0, 2):
            expected = syncs(accelerator, model, skip_first_batches(theirs, skipped))
            assert syncs(accelerator, model, skip_first_batches(ours, skipped)) == expected
        assert syncs(accelerator, model, ours) == syncs(accelerator, model, theirs)
        next(iter(ours))
        assert not accelerator.gradient_state.in_dataloader


def check_alone_accumulation_ends_with_an_epoch_of_unknown_length():
    accelerator, model = new_accelerator(gradient_accumulation_steps=4), torch.nn.Linear(1, 1)
    loader = accelerator.prepare(of_unknown_length().torch())
    assert syncs(accelerator, model, loader) == [False, False, False, True, True]
    assert syncs(accelerator, model, skip_first_batches(loader, 3)) == [False, False, True]
    assert not list(skip_first_batches(loader, 7)) and len(list(loader)) == 5


def check_alone_batches_reach_the_device():
    accelerator = new_accelerator()
    accelerator.state.device = torch.device("meta")
    placed, left = accelerator.prepare(start().torch(), start().torch(), device_placement=[None, False])
    assert {batch.device.type for batch in [*placed, *skip_first_batches(placed, 2)]} == {"meta"}
    assert {batch.device.type for batch in left} == {"cpu"}


def check_gathering_gives_each_row_once_in_order():
    accelerator = new_accelerator()
    # With 17 rows, one rank's last batch is longer than the others.
    for length in (16, 17, 19, 23):
        ids, means, names = [], [], []
        for batch in accelerator.prepare(start(length, shuffle=False).torch()):
            ids += accelerator.gather_for_metrics({"id": batch})["id"].tolist()
            means += accelerator.gather_for_metrics(batch.double().mean().repeat(4)).tolist()
            names += accelerator.gather_for_metrics([str(row) for row in batch.tolist()])
            assert accelerator.gather(batch.sum()).numel() == WORLD
        assert ids == list(range(length)) and names == list(map(str, ids))
        assert len(means) == length and sum(means) == pytest.approx(sum(ids))


def check_skipped_batches_are_not_made():
    made = Path(f"made-{RANK}")

    def noted(batch):
        with made.open("a") as log:
            print(*batch, file=log)
        return batch

    with start(400, shuffle=False, map_batch=noted) as feed:
        loader = new_accelerator().prepare(feed.torch())
        made.write_text("")
        rest = skip_first_batches(loader, len(loader) - 2)
        assert len(rest) == 2 and len(rest.dataset) == 400 and rows(rest)[0][0] == 400 - 8 * WORLD + 4 * RANK
    assert not set(map(int, made.read_text().split())) & set(range(100, 400 - 8 * WORLD))


def check_the_usual_loop_resumes_at_any_step():
    whole, steps = epochs(0, 1, 2, 3), len(epochs(0))
    accelerator = new_accelerator()
    loader, done = accelerator.prepare(start().torch()), 0
    for _ in range(3):
        for _ in loader:
            done += 1
            accelerator.save_state(f"step-{done}")
    accelerator.wait_for_everyone()

    def resumed(epoch, step, told):
        accelerator = new_accelerator()
        loader, seen = accelerator.prepare(start().torch()), []
        if "state" in told:
            accelerator.load_state(f"step-{epoch * steps + step}")
        for number in range(epoch, 4):
            if "before" in told:
                loader.set_epoch(number)
            active = accelerator.skip_first_batches(loader, step) if number == epoch else loader
            if "after" in told:
                active.set_epoch(number)
            for batch in active:
                seen.append(batch.tolist())
                saved = loader.state_dict()
                assert saved["epoch"] * steps + saved["position"] // (4 * WORLD) == epoch * steps + step + len(seen)
        return seen

    for epoch, step in [(0, 1), (2, 0), (2, 3), (1, steps), (2, steps - 1)]:
        for told in (["state"], ["before"], ["after"], ["state", "before"], ["state", "after"]):
            assert resumed(epoch, step, told) == whole[epoch * steps + step :], (epoch, step, told)


def check_a_loaded_state_has_the_step_only_where_a_dataloader_would():
    def prepared(*, registered=False, stateful=False):
        accelerator = new_accelerator(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
        loader = accelerator.prepare(start().torch())
        if registered:
            accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    for number, options in enumerate([{}, {"registered": True}, {"stateful": True}]):
        accelerator, loader = prepared(**options)
        loader.set_epoch(3)
        batches = iter(loader)
        next(batches), next(batches)
        accelerator.save_state(f"state-{number}")
        batches.close()
        accelerator.wait_for_everyone()
        accelerator, loader = prepared(**options)
        accelerator.load_state(f"state-{number}")
        assert rows(loader) + rows(loader) == epochs(3, 4)[2 if options else 0 :]
        accelerator.load_state(f"state-{number}")
        assert rows(skip_first_batches(loader, 2)) + rows(loader) == epochs(3, 4)[2:]


def check_alone_an_epoch_that_was_broken_off_is_finished_only_on_request():
    accelerator = new_accelerator()
    loader = accelerator.prepare(start().torch())
    list(loader), list(islice(loader, 3))
    accelerator.save_state("broken-off")
    assert rows(loader) == epochs(2)
    for skipped, expected in [(0, epochs(2, 3)), (3, epochs(1, 2)[3:])]:
        accelerator = new_accelerator()
        loader = accelerator.prepare(start().torch())
        accelerator.load_state("broken-off")
        assert rows(skip_first_batches(loader, skipped)) + rows(loader) == expected


def check_together_what_cannot_be_honoured_is_refused():
    for option in ("split_batches", "dispatch_batches"):
        with pytest.raises(shmfeed.UsageError, match=f'{option}.*Leave it out, pass rank="auto"'):
            new_accelerator(dataloader_config=DataLoaderConfiguration(**{option: True})).prepare(start().torch())
    assert rows(new_accelerator().prepare(start(rank="auto").torch())) == epochs(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RANK")
        no_rank = start(rank=None)
    accelerator = new_accelerator()
    with pytest.raises(shmfeed.UsageError, match='rank="auto"'):
        accelerator.prepare(no_rank.torch())
    with pytest.raises(shmfeed.UsageError, match=r"a second time\. Call accelerator.prepare first, and skip_first"):
        list(accelerator.prepare(skip_first_batches(start().torch(), 1)))
    assert rows(skip_first_batches(accelerator.prepare(start().torch()), 1)) == epochs(0)[1:]


def check_together_processes_that_share_a_model_are_told_their_rank():
    accelerator = new_accelerator()
    with pytest.MonkeyPatch.context() as patch:
        # Only the sizes are read, so no model is divided.
        patch.setattr(accelerator.state, "parallelism_config", ParallelismConfig(tp_size=2))
        with pytest.raises(shmfeed.UsageError) as caught:
            accelerator.prepare_data_loader(start().torch())
        options = eval(
            f"dict({re.search('Pass (.+) to the feed', str(caught.value))[1]})", {"accelerator": accelerator}
        )
        feed = shmfeed.start(shmfeed.Pipeline(np.arange(8), 4, shuffle=False), workers=0, **options)
        assert rows(accelerator.prepare_data_loader(feed.torch())) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def check_a_feed_of_arrays_is_refused_with_the_remedy():
    feed = start({"x": np.zeros((ROWS, 1), "f4")})
    for use in (
        lambda: new_accelerator().prepare(feed),
        lambda: skip_first_batches(feed, 1),
        lambda: new_trainer(feed).train(),
        lambda: new_trainer(feed).evaluate(),
        lambda: transformers.Trainer(Model(), arguments(), train_dataset=feed).train(),
    ):
        with pytest.raises(shmfeed.UsageError, match=r"feed\.torch\(\)"):
            use()
    assert rows(new_accelerator().prepare(start().torch())) == epochs(0)


def from_dataloader(**options):
    samples = [{"x": torch.tensor([float(row)]), "labels": row} for row in range(ROWS)]
    return shmfeed.start(shmfeed.from_dataloader(DataLoader(samples, 4, **options)), workers=0, rank="auto")


def check_the_feed_of_a_dataloader_is_prepared_as_it_is():
    accelerator = new_accelerator()
    feed = accelerator.prepare(from_dataloader())
    assert isinstance(feed, DataLoader) and len(feed.dataset) == ROWS
    for loader, first in [(skip_first_batches(feed, 2), 8 * WORLD), (feed, 0)]:
        gathered = [accelerator.gather_for_metrics(batch["labels"]) for batch in loader]
        assert torch.cat(gathered).tolist() == list(range(first, ROWS))


def check_a_state_of_the_last_batch_of_unknown_length_resumes_at_the_next_epoch():
    def values(loader):
        return [batch["x"].tolist() for batch in loader]

    for skipped in (0, 1):
        accelerator, steps = new_accelerator(), skipped
        loader = accelerator.prepare(of_unknown_length().torch())
        for _ in skip_first_batches(loader, skipped) if skipped else loader:
            steps += 1
            if accelerator.gradient_state.end_of_dataloader:
                accelerator.save_state(f"last-{skipped}")
        expected = values(loader)
        accelerator.wait_for_everyone()
        # A script goes on with the next epoch, or skips the whole of the one that it had reached.
        for trained in (None, 0, steps):
            accelerator = new_accelerator()
            loader = accelerator.prepare(of_unknown_length().torch())
            accelerator.load_state(f"last-{skipped}")
            seen = [] if trained is None else values(skip_first_batches(loader, trained))
            assert seen + (values(loader) if trained != 0 else []) == expected, (skipped, trained)


def learning_rates(accelerator, loader, size):
    """Of each step of two epochs. `size` gives the scheduler's steps, from the loader as it is before `prepare`."""
    optimizer, rates = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1), []
    scheduler = transformers.get_scheduler("linear", optimizer, 2, size(loader))
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                optimizer.step(), scheduler.step()
            rates += scheduler.get_last_lr()
    return len(loader), rates


def check_a_scheduler_that_is_sized_before_prepare_runs_as_with_a_dataloader():
    def after_a_peek(loader):
        len(loader), next(iter(loader))
        return 2 * len(loader)

    def with_max_train_steps(loader):
        len(loader)
        return 7 * WORLD

    # While a Trainer of an earlier check lives, lengths are those of one process.
    gc.collect()
    for accumulated, size in [
        (1, lambda loader: 2 * len(loader)),
        (1, lambda loader: 2 * len(loader.batch_sampler)),
        (1, after_a_peek),
        (2, with_max_train_steps),
        (2, lambda loader: 2 * len(loader) // 2),
        (3, lambda loader: 2 * math.ceil(len(loader) / 3)),
        (3, lambda loader: 2 * math.ceil(math.ceil(len(loader) / WORLD) / 3) * WORLD),
    ]:
        theirs, *ours = (
            learning_rates(new_accelerator(gradient_accumulation_steps=accumulated), loader, size)
            for loader in (DataLoader(range(ROWS), 4), from_dataloader(), start().torch())
        )
        assert ours == [theirs, theirs]


class LongerThanItSays(IterableDataset):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(range(2 * ROWS))


def check_together_a_length_that_was_the_wrong_one_raises():
    AcceleratorState._reset_state(reset_partial_state=False)
    early = from_dataloader()
    share = len(early)
    with pytest.raises(shmfeed.UsageError, match="2 times too fast"):
        learning_rates(new_accelerator(), early, lambda _: 2 * share)
    divided = from_dataloader(sampler=DistributedSampler(range(ROWS)))
    assert len(divided) == len(start()) == share == 5
    with pytest.raises(shmfeed.UsageError, match="2 times too fast"):
        learning_rates(new_accelerator(), divided, len)

    accelerator, unprepared, read_at_once = new_accelerator(), from_dataloader(), from_dataloader()
    assert len(unprepared) == 2 * share
    with pytest.raises(shmfeed.UsageError, match=r"accelerator\.prepare\(loader\)"):
        list(unprepared)
    stream = DataLoader(LongerThanItSays(), 4)
    assert len(shmfeed.start(shmfeed.from_dataloader(stream), workers=0, rank="auto")) == len(stream)
    assert len(list(accelerator.prepare(unprepared))) == len(unprepared) == share
    bar = tqdm(read_at_once, disable=True)
    assert bar.total == len(list(bar.iterable)) == len(read_at_once) == len(list(from_dataloader())) == share
    trainer = new_trainer(from_dataloader())
    assert len(trainer.get_train_dataloader()) == share


# ---- transformers' Trainer


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def forward(self, x, labels=None):
        loss = (self.layers(x) - x).square().mean() if self.training else x.mean()
        return {"loss": loss, "logits": x}


def arguments(**options):
    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.01}
    return transformers.TrainingArguments(**{"output_dir": "unused", **settings, **options})


def new_trainer(loader, evaluated=None, *, prepares=False, metrics=None, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader) if prepares else loader

        def get_eval_dataloader(self, _=None):
            return evaluated or loader

        get_test_dataloader = get_eval_dataloader

    return Trainer(Model(), arguments(**options), eval_dataset=[], compute_metrics=metrics)


def numbers(length=ROWS, **options):
    x = np.arange(length, dtype="f4")[:, None]
    return start({"x": x, "labels": np.arange(length)}, **options)


def assert_resumes_from_each_checkpoint(folder, new_loader, **options):
    def weights(checkpoint=None, **more):
        trainer = new_trainer(new_loader(), numbers(7).torch(), **options, **more)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return torch.cat([weight.ravel() for weight in trainer.model.parameters()]), trainer.state.global_step

    expected, steps = weights(output_dir=folder, save_strategy="steps", save_steps=1)
    assert steps > 5
    for step in range(1, steps):
        got, last = weights(f"{folder}/checkpoint-{step}")
        assert last == steps and torch.equal(got, expected), step


def check_trainer_resumes_to_the_same_weights():
    options = {"num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 4}
    assert_resumes_from_each_checkpoint("plain", lambda: numbers().torch(), **options)


def check_trainer_resumes_the_prepared_feed_of_a_dataloader_with_accumulation():
    options = {"num_train_epochs": 3, "gradient_accumulation_steps": 4}
    assert_resumes_from_each_checkpoint("accumulated", lambda: from_dataloader(shuffle=True), prepares=True, **options)


def check_trainer_resumes_a_source_of_unknown_length():
    options = {"max_steps": 12, "gradient_accumulation_steps": 2}
    assert_resumes_from_each_checkpoint("unknown", lambda: of_unknown_length().torch(), **options)


def check_trainer_evaluates_and_predicts_each_row_once_in_order():
    def count(result):
        return {"rows": len(result.label_ids)}

    for length in (16, 17, 23):
        trainer = new_trainer(numbers(length, shuffle=False).torch(), metrics=count)
        assert trainer.num_examples(trainer.get_train_dataloader()) == length
        for _ in range(2):
            metrics = trainer.evaluate()
            assert metrics["eval_rows"] == length and metrics["eval_loss"] == pytest.approx((length - 1) / 2)
        predicted = trainer.predict(None)
        assert predicted.predictions.ravel().tolist() == predicted.label_ids.tolist() == list(range(length))


def names(world_size):
    left_out = "check_together" if world_size == 1 else "check_alone"
    return [name for name in globals() if name.startswith("check_") and not name.startswith(left_out)]


if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:] or names(WORLD):
        try:
            results[name] = globals()[name]()
        except BaseException:
            results[name] = traceback.format_exc()
    Path(f"{RANK}.json").write_text(json.dumps(results))

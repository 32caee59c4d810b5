import json

import h5py
import numpy as np
import pytest
from support import joined, numbered

import shmfeed
from shmfeed.client.keras_checkpoint import CheckpointFile, Save


@pytest.fixture(scope="module", params=["direct", "order", "blocks", "files", "hooks", "endless"])
def pipeline(request, tmp_path_factory):
    """611 rows, by each route that a position can take to its row."""
    folder, kind = tmp_path_factory.mktemp("rows"), request.param
    if kind == "blocks":
        with h5py.File(folder / "rows.h5", "w") as file:
            wide = np.arange(611).repeat(20_000).reshape(611, -1)
            file.create_dataset("x", data=wide, chunks=(3, 20_000), compression=1)
        return shmfeed.Pipeline(shmfeed.arrays(folder / "rows.h5"), 8, shuffle=True, map_batch=lambda x: x[:, -1])
    if kind == "files":
        for number, part in enumerate(np.array_split(np.arange(611), 150)):
            np.save(folder / f"{number}.npy", part)
        return shmfeed.Pipeline(shmfeed.files(folder / "*.npy", np.load), 8, shuffle=True)
    if kind == "hooks":

        class Shuffling(list):
            def on_epoch_end(self):
                np.random.shuffle(self)

        return shmfeed.Pipeline(shmfeed.samples(Shuffling(range(611))), 8, shuffle=False)
    if kind == "endless":
        source = shmfeed.generator(lambda: (np.arange(13) + start % 611 for start in range(0, 10**9, 13)), steps=47)
        return shmfeed.Pipeline(source, 13, shuffle=False)
    return numbered(611, **({"order": lambda epoch, rng: rng.permutation(611)} if kind == "order" else {}))


@pytest.fixture(scope="module")
def server(pipeline):
    with shmfeed.start(pipeline, name="ranks", workers=2) as feed:
        yield feed


def lockstep(feeds, steps=None):
    rounds = zip(*feeds, strict=True)
    return list(rounds) if steps is None else [next(rounds) for _ in range(steps)]


@pytest.mark.parametrize("world", [2, 5, 8])
def test_ranks_have_equal_steps_and_every_row_once(server, world):
    feeds = [shmfeed.connect("ranks", rank=rank, world_size=world) for rank in range(world)]
    for epoch in range(2):
        rounds = lockstep(feeds)
        assert len(rounds) == len(feeds[0]) and all(len(batch) for step in rounds for batch in step)
        assert joined(batch for step in rounds for batch in step) == joined(server.epoch(epoch))
    assert sorted(joined(server.epoch(1))) == list(range(611))


def test_a_position_saved_at_four_ranks_resumes_at_three(server):
    four = [shmfeed.connect("ranks", rank=rank, world_size=4) for rank in range(4)]
    lockstep(four)
    before = lockstep(four, 5)
    saved = json.dumps(four[0].state_dict())
    assert len(saved) < 600 and all(feed.state_dict() == json.loads(saved) for feed in four)
    three = [shmfeed.connect("ranks", rank=rank, world_size=3) for rank in range(3)]
    for feed in three:
        feed.load_state_dict(json.loads(saved))
    rounds = before + lockstep(three) + lockstep(three)
    assert joined(batch for step in rounds for batch in step) == joined([*server.epoch(1), *server.epoch(2)])


def test_a_position_after_the_last_batch_starts_the_next_epoch(server):
    with shmfeed.connect("ranks") as feed, shmfeed.connect("ranks") as later:
        lockstep([feed], len(feed))
        later.load_state_dict(feed.state_dict())
        assert joined(later) == joined(server.epoch(1))


def test_processes_that_share_a_keras_position_file_keep_each_others_saves(tmp_path):
    files = [CheckpointFile(tmp_path / "position.json") for _ in range(2)]
    chief, other = (file.read() for file in files)
    alone, by_both = (Save(str(step), "", 0, {"epoch": 0, "position": step}, number=step) for step in range(2))
    chief.saves, other.saves = [alone, by_both], [by_both]
    for file, checkpoint in zip(files, (chief, other), strict=True):
        file.write(checkpoint, durable=False, shared=True)
    assert files[0].read().saves == [alone, by_both]

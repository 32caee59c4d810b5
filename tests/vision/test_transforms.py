"""torchvision needs another build of torch than the other tests, so this folder runs in `make test-vision`."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

import shmfeed


def test_a_v2_transform_gives_what_it_gives_in_the_caller():
    images = torch.randint(256, (10, 3, 12, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(images, torch.arange(10))
    transform = v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])])
    pipeline = shmfeed.Pipeline(shmfeed.samples(dataset), 4, shuffle=True, map_sample=transform)
    with shmfeed.start(pipeline, workers=2) as feed:
        delivered, rows = map(torch.cat, zip(*feed.torch(), strict=True))
    assert sorted(rows.tolist()) == list(range(10))
    torch.testing.assert_close(delivered, transform(images[rows]))


def test_a_transform_gets_tensors_from_a_source_of_arrays():
    images = np.arange(2 * 3 * 8 * 8).astype("uint8").reshape(2, 3, 8, 8)
    for stage in ("map_sample", "map_batch"):
        pipeline = shmfeed.Pipeline(images, 2, shuffle=False, **{stage: v2.RandomHorizontalFlip(1)})
        assert (pipeline.batch(0, 0) == images[..., ::-1]).all()


def test_channels_last_are_refused_until_the_transform_moves_them():
    images, flip = np.arange(2 * 8 * 8 * 3).astype("uint8").reshape(2, 8, 8, 3), v2.RandomHorizontalFlip(1)
    with pytest.raises(shmfeed.UserCodeError, match=r"Begin map_sample with v2.ToImage\(\)"):
        shmfeed.Pipeline(images, 2, shuffle=False, map_sample=flip).batch(0, 0)
    batch = shmfeed.Pipeline(images, 2, shuffle=False, map_sample=v2.Compose([v2.ToImage(), flip])).batch(0, 0)
    assert (batch == images.transpose(0, 3, 1, 2)[..., ::-1]).all()

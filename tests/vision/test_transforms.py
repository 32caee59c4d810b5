"""torchvision needs another build of torch than the other tests, so this folder runs in `make test-vision`."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import tv_tensors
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


def test_a_label_before_the_image_is_not_taken_for_it():
    source = {"label": np.arange(2), "image": np.full((2, 3, 8, 8), 255, "uint8")}
    for stage in ("map_sample", "map_batch"):
        batch = shmfeed.Pipeline(source, 2, shuffle=False, **{stage: v2.ToDtype(torch.float32, True)}).batch(0, 0)
        assert batch["label"].tolist() == [0, 1] and (batch["image"] == 1).all()


def test_an_image_is_never_flipped_without_its_mask():
    pairs, flip = (np.arange(192.0).reshape(1, 3, 8, 8), np.arange(64).reshape(1, 8, 8)), v2.RandomHorizontalFlip(1)
    with pytest.raises(shmfeed.UserCodeError, match=r"tv_tensors.Image\(image\) and tv_tensors.Mask\(mask\)"):
        shmfeed.Pipeline(pairs, 1, shuffle=False, map_sample=flip).batch(0, 0)

    def both(image, mask):
        return flip(tv_tensors.Image(image), tv_tensors.Mask(mask))

    batch = shmfeed.Pipeline(pairs, 1, shuffle=False, map_sample=both).batch(0, 0)
    assert all((got == given[..., ::-1]).all() for got, given in zip(batch, pairs, strict=True))

"""torchvision needs another build of torch than the other tests, so this folder runs in `make test-vision`."""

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

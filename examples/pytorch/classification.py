"""torchvision's recipe for classification: crops and flips of a folder of JPEGs, with MixUp and CutMix in collate.

Only the line with `shmfeed` differs from a script for a DataLoader.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import shmfeed

COLOURS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}


def make_data(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        name, colour = list(COLOURS.items())[number % len(COLOURS)]
        blotches = (colour + rng.normal(0, 40, (75, 100, 3))).clip(0, 255).astype("uint8")
        (folder / name).mkdir(exist_ok=True)
        Image.fromarray(blotches).resize((500, 375)).save(folder / name / f"{number}.jpg", quality=90)


def make_loader(folder, **options):
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            v2.RandomErasing(0.1),
        ]
    )
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=len(COLOURS)), v2.CutMix(num_classes=len(COLOURS))])

    def collate(samples):
        return mix(*torch.utils.data.default_collate(samples))

    return torch.utils.data.DataLoader(ImageFolder(folder, transform), 32, shuffle=True, collate_fn=collate, **options)


def train(batches, epochs):
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(8, len(COLOURS)))
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(epochs):
        right, mass = 0, 0
        for images, targets in batches:
            scores = model(images)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, targets).backward()
            optimizer.step()
            right, mass = right + (scores.argmax(1) == targets.argmax(1)).sum().item(), mass + targets.sum(0)
        history.append({"accuracy": right / len(batches.dataset), "images of each class": mass.round().tolist()})
        print(history[-1])
    return history


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        make_data(Path(folder), 150)
        with shmfeed.start(shmfeed.from_dataloader(make_loader(folder))) as feed:
            history = train(feed, epochs=4)

"""Detection: pictures of different sizes, each with any number of boxes, or none. A batch is two tuples.

Only the line with `shmfeed` differs from a script for a DataLoader.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import v2

import shmfeed


def make_data(folder, count):
    rng, annotations = np.random.default_rng(0), []
    for number in range(count):
        blotches = rng.integers(100, size=(75, 100, 3), dtype="uint8")
        image = Image.fromarray(blotches).resize((640 - 32 * (number % 3), 480))
        boxes = [[x, y, x + 120, y + 100] for x, y in rng.integers(350, size=(number % 4, 2)).tolist()]
        for box in boxes:
            ImageDraw.Draw(image).rectangle(box, "white")
        image.save(folder / f"{number}.jpg", quality=90)
        annotations.append(boxes)
    (folder / "boxes.json").write_text(json.dumps(annotations))


class Scenes(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder, self.boxes = Path(folder), json.loads(Path(folder, "boxes.json").read_text())
        self.transform = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        image = Image.open(self.folder / f"{index}.jpg")
        corners = torch.tensor(self.boxes[index], dtype=torch.float32).reshape(-1, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(image.height, image.width))
        return self.transform(image, {"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=int), "image_id": index})


def collate(samples):
    return tuple(zip(*samples, strict=True))


def make_loader(folder, **options):
    return torch.utils.data.DataLoader(Scenes(folder), 4, shuffle=True, collate_fn=collate, **options)


def train(batches, epochs):
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 32
    model = FCOS(backbone, 1, min_size=96, max_size=128, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)))
    optimizer, history = torch.optim.Adam(model.parameters(), 0.003), []
    for _ in range(epochs):
        losses, boxes = [], 0
        for images, targets in batches:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            boxes += sum(len(target["boxes"]) for target in targets)
        history.append({"loss": sum(losses) / len(losses), "boxes": boxes})
        print(history[-1])
    return history


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        make_data(Path(folder), 48)
        with shmfeed.start(shmfeed.from_dataloader(make_loader(folder))) as feed:
            history = train(feed, epochs=4)

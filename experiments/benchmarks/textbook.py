"""The Pi study's network and training, as a PyTorch tutorial would write them, without fedmq."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 16
LEARNING_RATE = 5e-4
DECAY = 0.995
MEAN, STD = 0.48, 0.24


class PilImages(Dataset[tuple[Tensor, int]]):
    """What torchvision's CIFAR10 does with Grayscale, ToTensor and Normalize, less its checks."""

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[np.int64]) -> None:
        self.images = np.ascontiguousarray(pixels.transpose(0, 2, 3, 1))
        self.labels: list[int] = labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        grey = Image.fromarray(self.images[row]).convert("L")
        image = torch.from_numpy(np.array(grey)).unsqueeze(0).float().div_(255)
        return image.sub_(MEAN).div_(STD), self.labels[row]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(6272, 64),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(64, 10),
    )


def train(model: nn.Module, images: PilImages, epochs: int) -> float:
    """Returns the last epoch's mean loss."""
    loader = DataLoader(images, batch_size=BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
    criterion = nn.CrossEntropyLoss()
    model.train()
    for _ in range(epochs):
        total = 0.0
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = criterion(model(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(labels)
        schedule.step()
    return total / len(images)


@torch.no_grad()
def score(model: nn.Module, images: PilImages) -> tuple[float, float]:
    """The mean loss, and the accuracy."""
    model.eval()
    loss = correct = 0.0
    for inputs, labels in DataLoader(images, batch_size=128):
        outputs = model(inputs)
        loss += nn.functional.cross_entropy(outputs, labels, reduction="sum").item()
        correct += (outputs.argmax(1) == labels).sum().item()
    return loss / len(images), correct / len(images)

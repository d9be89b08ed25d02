"""The Raspberry Pi study's network (its Appendix A), and the greyscale input it takes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmq.errors import InputError

# ITU-R 601 luma weights in 16-bit fixed point, as PIL's convert("L") has them.
_LUMA = (19595, 38470, 7471)
_PIXELS_AT_ONCE = 1 << 18


class PiCnn(nn.Module):
    """Two convolutions and two linear layers: 406,922 parameters on CIFAR-10."""

    def __init__(self, height: int, width: int, classes: int) -> None:
        super().__init__()
        if min(height, width) < 6:
            raise InputError(f"pi-cnn needs images of at least 6×6 pixels, not {height}×{width}.")
        self.conv1 = nn.Conv2d(1, 16, 3)
        self.conv2 = nn.Conv2d(16, 32, 3)
        self.fc1 = nn.Linear(32 * ((height - 4) // 2) * ((width - 4) // 2), 64)
        self.fc2 = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.conv1(images).contiguous(memory_format=torch.channels_last).relu()
        maps = F.max_pool2d(self.conv2(maps), 2).relu()
        hidden = self.fc1(F.dropout(maps.flatten(1), 0.25, self.training)).relu()
        logits: Tensor = self.fc2(F.dropout(hidden, 0.5, self.training))
        return logits


def greyscale(pixels: Tensor, mean: float, std: float) -> Tensor:
    """Normalised float32 (N, 1, H, W) from uint8 (N, C, H, W), rounded as PIL rounds."""
    count, channels, height, width = pixels.shape
    if channels not in (1, 3):
        raise InputError(f"pi-cnn needs images with 1 or 3 channels, not {channels}.")
    grey = torch.empty(count, 1, height, width, dtype=torch.float32, device=pixels.device)
    # In slices, since a wider copy of a whole data set would not fit in a Pi's memory.
    images_at_once = max(1, _PIXELS_AT_ONCE // (height * width))
    for source, target in zip(
        pixels.split(images_at_once), grey.split(images_at_once), strict=True
    ):
        target.copy_(_luma(source) if channels == 3 else source)
        target.div_(255).sub_(mean).div_(std)
    return grey


def _luma(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.int().split(1, dim=1)
    return (red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2] + (1 << 15)) >> 16

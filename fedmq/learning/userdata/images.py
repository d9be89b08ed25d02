"""Image folders. Only paths are kept in memory; each batch is decoded when it is drawn."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fedmq.data_settings import DataSettings
from fedmq.learning.userdata.errors import DataError
from fedmq.learning.userdata.files import lot
from fedmq.learning.userdata.labels import Labels
from fedmq.learning.userdata.samples import Inputs, Samples
from fedmq.learning.userdata.schema import Indices, Moments, Schema

_MEASURED = 256  # images are enough to estimate a channel's mean and variance
_HELD_OUT = {"test", "testing", "val", "valid", "validation"}
_TRAINING = {"train", "training"}


def decode(file: str, settings: DataSettings) -> NDArray[np.uint8]:
    """The picture as a viewer shows it, stretched to a square, as (channels, height, width)."""
    side = settings.image_size
    try:
        with Image.open(file) as stored:
            stored.draft(None, (2 * side, 2 * side))  # JPEG decodes far faster at a smaller size
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(f"{file} has 32-bit pixels of unknown range; save it with 8 or 16.")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if settings.grayscale else "RGB")
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, too large or not supported"
        raise DataError(f"Cannot read the image {file}: {reason}; convert or remove it.") from None
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@dataclass(frozen=True)
class _Decoder:
    files: list[str]
    schema: Schema

    def __call__(self, samples: Tensor) -> Tensor:
        pixels = np.empty((len(samples), *self.schema.input_shape), np.uint8)
        for slot, sample in enumerate(samples.tolist()):
            pixels[slot] = decode(self.files[sample], self.schema.settings)
        return self.schema.input_scale.apply(pixels, axis=-3)


class ImageSamples(Samples):
    """`folder/CLASS/**/image`, or that under `folder/train` and `folder/test`."""

    kind = "images"

    def __init__(self, folder: Path, files: list[Path], settings: DataSettings) -> None:
        paths = [parts for file in files if len(parts := file.relative_to(folder).parts) > 1]
        tops = {parts[0].lower() for parts in paths if len(parts) > 2}
        is_split = bool(tops & _TRAINING) and tops <= _TRAINING | _HELD_OUT
        if is_split:
            paths = [parts for parts in paths if len(parts) > 2]
        self._settings = settings
        self._files = [str(folder.joinpath(*parts)) for parts in paths]
        self._lots = np.array([lot("/".join(parts)) for parts in paths])
        if is_split and tops & _HELD_OUT:
            held_out = np.array([parts[0].lower() in _HELD_OUT for parts in paths])
        else:
            held_out = self._lots < settings.holdout
        self.training, self.held_out = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        self.shape = (1 if settings.grayscale else 3, settings.image_size, settings.image_size)
        classes = [parts[1 if is_split else 0] for parts in paths]
        self.labels = Labels.from_texts(classes, self._files.__getitem__)

    def moments(self) -> list[Moments]:
        chosen = self.training[np.argsort(self._lots[self.training])[:_MEASURED]]
        pictures = (decode(self._files[sample], self._settings) for sample in chosen)
        each = np.array([(pixels.mean((1, 2)), pixels.var((1, 2))) for pixels in pictures])
        return [
            Moments(
                count=len(self.training), mean=means.mean(), variance=means.var() + within.mean()
            )
            for means, within in each.transpose(2, 1, 0)
        ]

    def inputs(self, schema: Schema) -> Inputs:
        return _Decoder(self._files, schema)


def unlabelled(files: list[Path], schema: Schema) -> tuple[list[str], Inputs, Indices]:
    names = [str(file) for file in files]
    return names, _Decoder(names, schema), np.arange(len(names))

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image

from fedmq.data_settings import DataSettings
from fedmq.learning.userdata import DataError, open_source, read_for_prediction
from fedmq.learning.userdata.images import decode
from tests.userdata.helpers import everything, load, write


def save(path: Path, image: Image.Image, **options: Any) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return str(path)


def gray(level: int) -> Image.Image:
    return Image.new("L", (5, 3), level)


def test_a_mixed_folder(tmp_path: Path) -> None:
    save(tmp_path / "dark" / "a.PNG", gray(0).convert("P"))
    save(tmp_path / "dark" / "more" / "b.bmp", Image.new("1", (40, 9)))
    save(tmp_path / "light" / "c.JPeG", Image.new("CMYK", (64, 64)))
    save(tmp_path / "light" / "d.png", Image.new("RGBA", (2, 2)))  # transparent, so white
    for stray in ("dark/._a.PNG", "dark/Thumbs.db", ".cache/x.png", "labels.csv", "logo.png"):
        write(tmp_path / stray, "stray")
    loaded = load(tmp_path, image_size=4)
    inputs, _ = everything(pickle.loads(pickle.dumps(loaded.training)))
    assert loaded.labels() == ["dark", "dark", "light", "light"]
    assert (inputs.dtype, loaded.schema.input_shape) == (torch.float32, (3, 4, 4))
    assert torch.equal(inputs, torch.tensor([-1.0, -1, 1, 1]).view(4, 1, 1, 1).expand(4, 3, 4, 4))

    names, part = read_for_prediction(tmp_path / "light" / "d.png", loaded.schema)
    assert names == [str(tmp_path / "light" / "d.png")]
    assert torch.equal(everything(part)[0], inputs[3:])
    assert len(read_for_prediction(tmp_path / "dark", loaded.schema)[0]) == 2


def test_images_are_read_as_a_viewer_shows_them(tmp_path: Path) -> None:
    settings = DataSettings(image_size=2, grayscale=True)
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise
    turned = save(
        tmp_path / "a.png", Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=exif
    )
    assert decode(turned, settings).tolist() == [[[3, 1], [4, 2]]]
    deep = save(tmp_path / "b.png", Image.fromarray(np.full((2, 2), 0x8000, np.uint16)))
    assert decode(deep, settings).tolist() == [[[128, 128], [128, 128]]]


def test_images_are_decoded_when_drawn(tmp_path: Path) -> None:
    save(tmp_path / "a" / "1.png", gray(0))
    save(broken := tmp_path / "b" / "2.png", gray(9))
    training = load(tmp_path).training
    broken.write_bytes(broken.read_bytes()[:45])
    assert training.take(torch.tensor([0]))[0].shape == (1, 3, 32, 32)
    with pytest.raises(DataError, match=r"b/2\.png: it is damaged"):
        training.take(torch.tensor([1]))


def test_images_keep_their_side_when_more_arrive(tmp_path: Path) -> None:
    for level in range(0, 80, 2):
        save(tmp_path / "ab"[level % 4 // 2] / f"{level}.png", gray(level))
    before = load(tmp_path, holdout=0.3, image_size=1, grayscale=True)
    source = open_source(tmp_path, before.schema.settings)
    stamp = source.stamp()
    for level in range(1, 80, 2):
        save(tmp_path / "a" / f"{level}.png", gray(level))
    assert source.stamp() != stamp
    after = np.ravel(before.inputs(source.load(before.schema)[1]))
    assert sorted(after[after % 2 == 0]) == sorted(np.ravel(before.inputs(before.held_out)))
    assert 6 <= len(before.held_out) <= 18


def test_train_and_test_folders_are_parts_not_classes(tmp_path: Path) -> None:
    for name in ("train/cat/1.png", "train/dog/1.png", "Test/dog/1.png"):
        save(tmp_path / name, gray(0))
    loaded = load(tmp_path)
    assert (loaded.labels(), loaded.labels(loaded.held_out)) == (["cat", "dog"], ["dog"])

"""A small BatchNorm network. fedmq reads the images, and says what shape they have."""

from torch import nn


def block(channels_in, channels_out):
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def build_model(input_shape, outputs):
    channels, height, width = input_shape
    features = 32 * (height // 4) * (width // 4)
    return nn.Sequential(
        block(channels, 16), block(16, 32), nn.Flatten(), nn.Linear(features, outputs)
    )


def top2(outputs, targets):
    return (outputs.topk(2).indices == targets[:, None]).any(1).float().mean()


metrics = {"top2": top2}

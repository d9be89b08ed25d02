"""What is learned: the model, its loss and optimizer, and how samples become its inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmq.errors import unknown_name
from fedmq.learning.batches import Batches, TensorBatches
from fedmq.learning.datasets import Images, benchmark
from fedmq.learning.optimizers import Optimizer, make_optimizer
from fedmq.learning.payloads import Payload, Weights
from fedmq.learning.pi_cnn import PiCnn, greyscale
from fedmq.learning.training import accuracy
from fedmq.settings import Method

Measure = Callable[[Any, Tensor], Tensor | float]

MODELS = ("pi-cnn",)


def to_samples(images: Images) -> Payload:
    """Images as they travel. Server and device must agree on this to the byte."""
    return {"inputs": images.pixels, "targets": images.labels}


class Task:
    def __init__(self, method: Method, processor: torch.device) -> None:
        if method.model not in MODELS:
            raise unknown_name("model", method.model, MODELS)
        self.method = method
        self.processor = processor
        self._benchmark = benchmark(method.dataset)

    @property
    def classes(self) -> int:
        return len(self._benchmark.classes)

    @property
    def measures(self) -> Mapping[str, Measure]:
        return {"loss": self.loss, "accuracy": accuracy}

    def model(self, weights: Weights | None = None) -> nn.Module:
        """A new model on this machine's processor, freshly initialised or holding `weights`."""
        _, height, width = self._benchmark.shape
        model = PiCnn(height, width, self.classes)
        if weights is not None:
            model.load_state_dict(weights)
        return model.to(self.processor)

    def weights(self, model: nn.Module) -> Weights:
        """What travels of `model`, on the CPU."""
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def optimizer(self, model: nn.Module) -> Optimizer:
        training = self.method.training
        return make_optimizer(
            training.optimizer,
            model,
            lr=self.method.lr,
            momentum=training.momentum,
            weight_decay=training.weight_decay,
        )

    def batches(self, samples: Payload) -> Batches:
        """Samples as they travel, made ready for the model."""
        pixels, labels = torch.as_tensor(samples["inputs"]), torch.as_tensor(samples["targets"])
        inputs = greyscale(pixels, self._benchmark.grey_mean, self._benchmark.grey_std)
        return TensorBatches(inputs, labels.clone())  # A view would keep the raw pixels alive.

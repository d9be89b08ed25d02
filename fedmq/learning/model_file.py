"""Model files: safetensors, whose metadata says how to build the model and prepare its inputs."""

import pickle
from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedmq.errors import InputError
from fedmq.files import write_atomically
from fedmq.learning.payloads import Weights
from fedmq.learning.recipe import Recipe
from fedmq.learning.userdata import Schema
from fedmq.learning.wordpiece import VOCABULARY_SIZE
from fedmq.settings import Method, Width
from fedmq.user_code import Code

FILE_NAME = "model.safetensors"
_KEY = "fedmq"


class Card(BaseModel):
    format: Literal[1] = 1
    model: str | None = None
    dataset: str | None = None
    task: Code | None = None
    preprocessing: Schema | None = None
    vocabulary: Annotated[tuple[str, ...], Field(max_length=VOCABULARY_SIZE)] | None = None
    width: Width = 1.0
    head_width: Width | None = None
    """Like `width`, a share of the full model's channels, whatever the run's own width was."""

    @classmethod
    def of(cls, recipe: Recipe) -> "Card":
        schema, method = recipe.preprocessing, recipe.method
        dataset = None if schema else method.dataset  # A path is nobody else's business.
        return cls(
            model=method.model,
            dataset=dataset,
            task=recipe.task_code,
            preprocessing=schema,
            vocabulary=recipe.vocabulary,
            width=method.width,
        )

    def recipe(self) -> Recipe:
        method = Method(model=self.model, dataset=self.dataset)
        return Recipe(
            method=method,
            task_code=self.task,
            preprocessing=self.preprocessing,
            vocabulary=self.vocabulary,
        )


def tensors_of(weights: Weights) -> dict[str, Tensor]:
    """Cloned, since safetensors refuses tensors that share memory, as tied weights do."""
    return {
        name: value.detach().cpu().contiguous().clone()
        for name, value in sorted(weights.items())
        if isinstance(value, Tensor)
    }


def save_model(path: Path, tensors: dict[str, Tensor], card: Card | None) -> None:
    metadata = {_KEY: card.model_dump_json(exclude_none=True)} if card else None
    write_atomically(path, [safetensors.torch.save(tensors, metadata)])


def load_model(path: Path) -> tuple[Weights, Card]:
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
        if text is None:
            raise InputError(f"{path} does not say how to build its model, as fedmq's files do.")
        return safetensors.torch.load_file(path), Card.model_validate_json(text)
    except (OSError, SafetensorError) as error:
        raise InputError(f"The model {path} cannot be read: {error}.") from None
    except ValidationError:
        raise InputError(f"The model {path} is damaged, or needs a newer fedmq.") from None


def start_from(path: Path, model: nn.Module) -> list[str]:
    """Load a state dict into `model`. Returns the names that the file leaves as they were."""
    try:
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"The weights {path} cannot be read: {error.strerror or error}.") from None
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
        weights = None
    if not isinstance(weights, dict) or not all(isinstance(v, Tensor) for v in weights.values()):
        raise InputError(
            f"{path} holds no state dict; save one with torch.save(model.state_dict())."
        )
    own = model.state_dict()
    for name, value in weights.items():
        if name not in own:
            raise InputError(f"{path} has {name!r}, which the model lacks.")
        if value.shape != own[name].shape:
            raise InputError(
                f"{name!r} is {list(value.shape)} in {path}, not {list(own[name].shape)}."
            )
    return list(model.load_state_dict(weights, strict=False).missing_keys)

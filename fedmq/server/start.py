"""The weights that a run starts from."""

import logging
from dataclasses import dataclass

from fedmq.learning.model_file import start_from
from fedmq.learning.payloads import Weights
from fedmq.learning.task import Task, frozen_names, whole

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    trained: Weights
    frozen: Weights
    """The parameters that do not train, and so travel only once."""

    @classmethod
    def of(cls, task: Task) -> "Start":
        model = task.model()
        if (path := task.method.training.initial_weights) and (kept := start_from(path, model)):
            more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
            log.info("%s does not have %s%s, which start as they were built.", path, kept[0], more)
        weights, frozen = whole(model), frozen_names(model)
        return cls(task.weights(model), {n: v for n, v in weights.items() if n in frozen})

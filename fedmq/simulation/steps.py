"""The time of a job's training without the training, within the job's allowance."""

import math
from dataclasses import replace
from itertools import cycle

from fedmq.budgets import Allowance, Stopwatch
from fedmq.executors import Done
from fedmq.settings import Method
from fedmq.simulation.machines import Charge


async def pass_steps(done: Done, method: Method, allowance: Allowance, charge: Charge) -> Done:
    """`done`, as it would be after the steps that `Device.fit` would have taken."""
    whole, watch = method.epochs * done.samples, Stopwatch(allowance)
    epoch = [
        min(method.batch_size, done.samples - start)
        for start in range(0, done.samples, method.batch_size)
    ]
    trained = steps = 0
    for size in cycle(epoch):
        trained, steps = trained + size, steps + 1
        if watch.end < math.inf:
            await charge(size)
        if not watch.step_taken() or trained >= allowance.work * whole:
            break
    if watch.end == math.inf:
        await charge(trained)  # At once, as a timer for each step would slow a large fleet.
    cut_short = trained < min(1, allowance.work) * whole
    return replace(done, steps=steps, trained=trained, work=trained / whole, cut_short=cut_short)

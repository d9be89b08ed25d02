"""What a job's budget comes to, once the device knows how long its download took."""

from fedmq.budgets import Allowance
from fedmq.concurrency import now
from fedmq.protocol.messages import Budget

# Devices that stop together also upload together, which is slower than their downloads were.
_UPLOAD_CAUTION = 1.5
# A job that goes a little slower than planned may still finish.
_LEEWAY = 1.1


def allowance_of(budget: Budget | None, ordered: float, seconds_per_byte: float) -> Allowance:
    """`ordered` is when the budget arrived, and `seconds_per_byte` is of the download."""
    if budget is None:
        return Allowance()
    upload = budget.reply_bytes * seconds_per_byte
    until = None if budget.stop is None else ordered + budget.stop - _UPLOAD_CAUTION * upload
    if (fit := budget.fit) is None:
        return Allowance(until=until)
    left = ordered + fit.seconds - upload - now()
    if fit.set_seconds is None:
        # With no speed to go by, the clock decides, unless the download has used the time up.
        return Allowance(fit.most, left, until) if left > 0 else Allowance(fit.least, None, until)
    work = min(max(left / fit.set_seconds, fit.least), fit.most)
    return Allowance(work, _LEEWAY * max(left, work * fit.set_seconds), until)

"""How fast a device has been lately."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """A rate is None until it has been measured."""

    samples_per_second: float | None = None
    """In training its recent jobs' model, without the waits for the server."""
    seconds_per_job: float = 0.0
    """What a job costs besides its training, its calls and its large transfers."""
    down_bytes_per_second: float | None = None
    up_bytes_per_second: float | None = None
    call_seconds_per_sample: float = 0.0
    """Waiting for the answers to `Device.call`, with their transfers."""

    def training_seconds(self, samples: float) -> float:
        return _time(samples, self.samples_per_second) + samples * self.call_seconds_per_sample

    def seconds(self, samples: float, bytes_down: float, bytes_up: float) -> float:
        """The time of such a job. What has not been measured counts as free."""
        down = _time(bytes_down, self.down_bytes_per_second)
        up = _time(bytes_up, self.up_bytes_per_second or self.down_bytes_per_second)
        return self.seconds_per_job + down + self.training_seconds(samples) + up


def _time(amount: float, rate: float | None) -> float:
    return amount / rate if rate else 0.0

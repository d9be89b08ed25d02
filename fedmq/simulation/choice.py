"""What `--profile` names: a built-in profile, a file, or a run's folder."""

from pathlib import Path

from fedmq import config
from fedmq.analysis.replay import read_runs
from fedmq.errors import InputError
from fedmq.simulation import profile as profiles
from fedmq.simulation.fitting import fit_profile
from fedmq.simulation.profile import Profile


def choose_profile(name: str, *, timing_only: bool) -> tuple[Profile, config.Layer]:
    """The profile, and the default settings that come with it."""
    path = Path(name).expanduser()
    if name in profiles.built_in_names() or not (path.exists() or path.suffix or "/" in name):
        profile = profiles.built_in(name)
    elif path.is_dir():
        return _from_run(path, timing_only)
    else:
        profile = profiles.read_profile(path)
    return profile, {"devices": profile.size}


def _from_run(folder: Path, timing_only: bool) -> tuple[Profile, config.Layer]:
    if not (folder / config.FILE_NAME).is_file():
        raise InputError(f"{folder} holds no {config.FILE_NAME}, so it is not a run's folder.")
    layer = config.read_file(folder / config.FILE_NAME)
    run = read_runs(folder)[-1]
    if run.simulated:  # Its profile is known, and needs no fitting.
        profile = profiles.read_profile(folder / profiles.FILE_NAME)
    else:
        profile = fit_profile(run, config.resolve(layer).epochs)
        layer["devices"] = profile.size
    if layer.get("per_round") == layer.get("clients"):
        layer.pop("per_round", None)  # It meant all of them, also if there are now more or fewer.
    if timing_only and layer.pop("target_accuracy", None):
        layer["rounds"] = len(run.rounds)
    if "data_dir" in layer and not Path(layer["data_dir"]).exists():
        del layer["data_dir"]  # The run was on another machine.
    return profile, layer

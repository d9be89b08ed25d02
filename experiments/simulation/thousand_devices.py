"""What `--timing-only` costs for 1,000 devices and 20 rounds, start-up included."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click


@click.command(help=__doc__)
@click.argument("profiles", nargs=-1)
def main(profiles):
    print("| Profile | Simulated time, s | CPU, s | Peak memory, MB | Run folder, MB |")
    print("|---|--:|--:|--:|--:|")
    for profile in profiles or ("pi3b-ethernet", "pi3b-mixed"):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "fedmq", "simulate", "--timing-only", "--out", out]
            sizes = ["--devices", "1000", "--clients", "1000", "--rounds", "20"]
            with subprocess.Popen(
                [*command, "--profile", profile, *sizes], stdout=subprocess.DEVNULL
            ) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"The simulation of {profile} failed.")
            elapsed = json.loads(Path(out, "summary.json").read_text())["elapsed_s"]
            disk = sum(file.stat().st_size for file in Path(out).iterdir())
        print(
            f"| `{profile}` | {elapsed:,.0f} | {usage.ru_utime + usage.ru_stime:.1f} "
            f"| {usage.ru_maxrss * 1024 / 1e6:.0f} | {disk / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()

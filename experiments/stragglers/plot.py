"""Accuracy against virtual minutes, with a panel for each fleet."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from simulations import TARGET

_COLOURS = ("#7f7f7f", "#1f78b4", "#e6550d")


def draw(panels, path):
    """`panels` has, by title, the curves by label."""
    colours = dict(zip(next(iter(panels.values())), _COLOURS, strict=False))
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        axes.axhline(TARGET, color="black", linewidth=0.6, linestyle=":")
        for label, curve in curves.items():
            axes.plot(*zip(*curve.points, strict=True), color=colours[label], label=label)
            if minutes := curve.minutes_to(TARGET):
                axes.plot(minutes, curve.accuracy_at(minutes), "o", color=colours[label])
        axes.set(title=title, xlabel="Virtual minutes", xlim=(0, None), ylim=(0.3, None))
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_ylabel("Test accuracy")
    all_axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(
        *all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)

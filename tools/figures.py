"""The paper's figures, redrawn from runs."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import runs
from scripts import bdql

matplotlib.rcParams["text.parse_math"] = False  # titles hold users' text
COLOURS = {name: f"C{i}" for i, name in enumerate(runs.VARIANTS)}
MAX_PANELS = 60


def grid(panels: int, across: int = 3) -> tuple[Figure, list[Any]]:
    across = min(across, panels)
    down = math.ceil(panels / across)
    figure = Figure((4.4 * across, 3.1 * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, i + 1) for i in range(panels)]


def band(axes: Any, steps: Any, curves: Any, **style: Any) -> None:
    """The seeds' mean, shaded from the lowest seed to the highest."""
    axes.locator_params(axis="x", nbins=5)
    (line,) = axes.plot(steps, np.mean(curves, 0), marker="." if len(steps) == 1 else "", **style)
    axes.fill_between(steps, np.min(curves, 0), np.max(curves, 0), color=line.get_color(), alpha=0.15, lw=0)


def curves(axes: Any, group: runs.Group, column: str, names: Any) -> None:
    for name in names:
        algorithm, prefix = runs.VARIANTS[name]
        logs = [[row for row in run.curve() if prefix + column in row] for run in group.of(algorithm)]
        if logs and logs[0]:
            values = [[row[prefix + column] for row in log] for log in logs]
            band(axes, [row["step"] for row in logs[0]], values, label=name, color=COLOURS[name])
    if cloned := column == "score" and group.scores("bdql", "cloning"):
        axes.axhline(np.mean(cloned), color="grey", ls="--", label="D-BC")
    axes.set(xlabel="updates", ylabel=column)
    if axes.lines:
        axes.legend(fontsize=7)


def histograms(axes: Any, group: runs.Group) -> None:
    for name, algorithm in [("diffusion", "bdql"), ("MLP", "bql_mlp")]:
        if notes := [run.summary["notes"] for run in group.of(algorithm)]:
            counts = np.sum([note["cloning_distance_counts"] for note in notes], 0)
            label = f"{name}, mean {np.mean([note['cloning_distance'] for note in notes]):.3f}"
            shown = max(np.flatnonzero(counts)) + 1
            axes.stairs(
                counts[:shown] / counts.sum(), np.arange(shown + 1) / 100, label=label, fill=True, alpha=0.5
            )
    axes.set(xlabel="clone's distance from the dataset's action", ylabel="share of rows")
    axes.legend(fontsize=7)


def projections(panels: list[Any], data: bdql.Dataset, title: str) -> None:
    """States on their two principal components, coloured by action and by reward."""

    def components(values: np.ndarray) -> np.ndarray:
        values = (values - values.mean(0)) / (values.std(0) + 1e-12)
        found = values @ np.linalg.svd(values, full_matrices=False)[2].T
        return np.pad(found, [(0, 0), (0, 1)])

    def unit(values: np.ndarray) -> np.ndarray:
        return (values - values.min(0)) / (np.ptp(values, axis=0) + 1e-12)

    rows = np.random.default_rng(0).choice(len(data.rewards), min(4000, len(data.rewards)), replace=False)
    points = unit(components(data.observations[rows].astype(float))[:, :2])
    colours = {"action, first component": components(data.actions[rows])[:, 0], "reward": data.rewards[rows]}
    for axes, (name, colour) in zip(panels, colours.items(), strict=True):
        axes.figure.colorbar(axes.scatter(*points.T, c=unit(colour), s=3), label=name)
        axes.set(xlabel="state component 1", ylabel="state component 2")
        axes.set_title(title, fontsize=9)


def datasets(groups: list[runs.Group]) -> Iterator[bdql.Dataset]:
    """The runs' datasets that are at hand. Nothing is downloaded."""
    for group in {group.data_hash: group for group in groups}.values():
        name = group.runs[0].summary["config"]["dataset"]
        if (bdql.d4rl_path(name) if name in bdql.D4RL_SHA256 else Path(name)).exists():
            data = bdql.load_dataset(name)
            if data.facts()["sha256"] == group.data_hash:
                yield data
                continue
        print(f"no projection of {group.label}: {name} is missing or has changed")


def draw(groups: list[runs.Group], names: dict[str, str]) -> Iterator[tuple[str, Figure]]:
    if len(groups) > MAX_PANELS:
        raise bdql.UserError(f"{len(groups)} experiments are too many to draw; give fewer, or --no_figures")

    def panels(chosen: list[runs.Group], each: int = 1) -> tuple[Figure, list[tuple[Any, runs.Group]]]:
        figure, axes = grid(len(chosen) * each, 3 if each == 1 else each)
        pairs = [(panel, chosen[i // each]) for i, panel in enumerate(axes)]
        for panel, group in pairs:
            panel.set_title(f"{group.label} ({names[group.settings]})", fontsize=9)
        return figure, pairs

    if scored := [group for group in groups if group.env != "none"]:
        figure, pairs = panels(scored)
        for axes, group in pairs:
            curves(axes, group, "score", runs.VARIANTS)
        yield "Learning curves (Fig. 2)", figure
    if cloned := [group for group in groups if group.of("bdql") or group.of("bql_mlp")]:
        figure, pairs = panels(cloned)
        for axes, group in pairs:
            histograms(axes, group)
        yield "Distance from the data (Fig. 3 and 7)", figure
    if tuned := [group for group in scored if group.of("bdql")]:
        figure, pairs = panels(tuned, 2)
        for i, (axes, group) in enumerate(pairs):
            curves(axes, group, ["score", "distance"][i % 2], ["BDQL", "BDQL+SWA", "BDQL+BC"])
        yield "Two stages (Fig. 4)", figure
    figure, all_axes = grid(2 * len({group.data_hash for group in groups}), 2)
    for data in datasets(groups):
        projections([all_axes.pop(0), all_axes.pop(0)], data, data.label)
    for axes in all_axes:
        axes.remove()
    if figure.axes:
        yield "Dataset projections (Fig. 5 and 6)", figure

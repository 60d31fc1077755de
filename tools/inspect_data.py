"""Describe a dataset: episodes, returns, ranges and problems, with an optional figure.

python tools/inspect_data.py examples/quickstart.npz --plot data.png
"""

from pathlib import Path

import numpy as np

import figures
from scripts import bdql, command_line


def problems(data: bdql.Dataset, lengths: np.ndarray, env: str) -> list[str]:
    found = []
    try:
        scaling = bdql.fit_scaling(data, None if env == "none" else bdql.make_env(env), normalize=False)
        bdql.make_tensors(data, scaling, needs_next_action=True)
    except bdql.UserError as error:
        found.append(f"bdql.py would refuse it: {error}")
    if data.unmarked_ends:
        found.append(f"{data.unmarked_ends} episodes end with no flag; they count as timeouts")
    if single := int((lengths == 1).sum()):
        found.append(f"{single} episodes have a single row")
    for name, values in [("observation", data.observations), ("action", data.actions)]:
        if (constant := np.flatnonzero(np.ptp(values, axis=0) == 0)).size:
            found.append(f"{name} columns that never change: {', '.join(map(str, constant))}")
    spans = np.ptp(data.observations, axis=0)
    if spans.any() and spans.max() > 1000 * spans[spans > 0].min():
        found.append("observation columns differ over 1000-fold in range: keep normalize_states on")
    if np.ptp(data.rewards) == 0 and not data.terminals.any():
        found.append(
            "every reward is the same and no episode terminates, so no action is better than another"
        )
    if abs(data.rewards).max() > 1000:
        found.append("some rewards exceed 1000 in size; the critics learn faster if you scale them down")
    return found


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("dataset", help="anything that --dataset takes")
    parser.add_argument("--env", default="none", help="also check that the data fits this environment")
    parser.add_argument("--plot", type=Path, help="write a figure to this .png, .pdf or .svg file")
    args = parser.parse_args()
    if args.plot and args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise bdql.UserError("--plot must end in .png, .pdf or .svg")
    data = bdql.load_dataset(args.dataset)
    lengths, returns = np.diff(np.flatnonzero(data.terminals | data.timeouts), prepend=-1), data.returns()
    columns = {"episode length": lengths, "return": returns, "reward": data.rewards}
    columns |= {f"action {i}": values for i, values in enumerate(data.actions.T)}
    columns |= {f"observation {i}": values for i, values in enumerate(data.observations.T)}
    print(bdql.FACTS_LINE.format(**data.facts()), "\n")
    print(" " * 16, *(f"{name:>11}" for name in ("min", "mean", "std", "max")))
    for name, values in columns.items():
        numbers = values.min(), values.mean(dtype=float), values.std(dtype=float), values.max()
        print(f"{name:16}", *(f"{number:11.5g}" for number in numbers))
    print("\nproblems:", *problems(data, lengths, args.env) or ["none found"], sep="\n  ")
    if args.plot:
        figure, panels = figures.grid(6)
        for axes, name in zip(panels, ["episode length", "return", "reward"], strict=False):
            axes.hist(columns[name].astype(float), 40)
            axes.set(xlabel=name, ylabel="count")
        panels[3].boxplot(data.actions[:: len(data.actions) // 50_000 + 1], whis=(0, 100),
                          positions=range(data.actions.shape[1]))  # fmt: skip
        panels[3].set(xlabel="action column", ylabel="quartiles and range")
        figures.projections(panels[4:], data, data.label)
        figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    bdql.run_command(main)

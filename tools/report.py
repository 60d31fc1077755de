"""Tables and figures from finished runs, beside the paper's numbers.

    python tools/report.py runs/paper --out report

Runs share a row only if their data, environment, simulator, budget and other settings all agree.
"""

import csv
import re
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

import figures
import runs
from scripts import bdql, command_line

with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
    PUBLISHED = {(row.pop("result"), row.pop("task")): row for row in csv.DictReader(file)}


def text(words: str) -> str:
    """Users' text, safe in a Markdown table."""
    return re.sub(r"([\\`*\[\]<>|&!])", r"\\\1", " ".join(words.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, less the columns that are empty."""
    used = [i for i in range(len(header)) if any(row[i] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line[i] for i in used) + " |" for line in lines) if rows else "None."


def cell(scores: list[float], published: str = "") -> str:
    if not scores:
        return ""
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    paper = f" / *{published.partition('±')[0]}*" if published else ""
    return f"{statistics.fmean(scores):.1f}{spread} ({len(scores)}){paper}"


def columns(result: str) -> dict[str, tuple[str, str]]:
    variants = {name: (algorithm, prefix + result) for name, (algorithm, prefix) in runs.VARIANTS.items()}
    return {"D-BC": ("bdql", "cloning"), **variants, "Selected": ("bdql", "selected")}


def results(groups: list[runs.Group], result: str, key: str, names: dict[str, str]) -> str:
    rows = []
    for group in groups:
        paper = PUBLISHED.get((result, group.task), {}) if (result, key) != ("best", "score") else {}
        cells = [cell(group.scores(*of, key), paper.get(name, "")) for name, of in columns(result).items()]
        if any(cells):
            rows.append(
                [
                    f"{text(group.label)} `{group.data_hash[:6]}`",
                    text(group.env),
                    names[group.settings],
                    *cells,
                ]
            )
    return table(["Data", "Env", "Settings", *columns(result)], rows)


def published(result: str) -> str:
    rows = [[task, *cells.values()] for (kind, task), cells in PUBLISHED.items() if kind == result]
    means = [
        statistics.fmean(float(c.partition("±")[0]) for c in column)
        for column in list(zip(*rows, strict=True))[1:]
    ]
    header = ["Task", *next(iter(PUBLISHED.values()))]
    return table(header, [*rows, ["mean of these cells", *(f"{mean:.2f}" for mean in means)]])


def iqm(*tasks: np.ndarray) -> np.ndarray:
    """Mean of the middle half along the last axis. Tasks weigh the same, however many seeds each has."""
    scores, seeds = np.concatenate(tasks, -1), np.array([task.shape[-1] for task in tasks])
    weights, order = np.repeat(1 / seeds / len(tasks), seeds), scores.argsort()
    cut = seeds.sum() // 4 / seeds.sum()  # whole runs, when every task has as many
    kept = np.diff(weights[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.sort(scores), -1, kept)


def iqm_interval(tasks: list[list[float]]) -> str:
    """IQM and, given several seeds of every task, its 95% interval, resampling within tasks."""
    if not tasks:
        return ""
    point, random = f"{iqm(*map(np.array, tasks)):.1f}", np.random.default_rng(0)
    if min(map(len, tasks)) < 2:
        return point
    low, high = np.percentile(iqm(*(random.choice(t, (5000, len(t))) for t in tasks)), [2.5, 97.5])
    return f"{point} [{low:.1f}, {high:.1f}]"


def aggregates(groups: list[runs.Group], names: dict[str, str]) -> str:
    suites = defaultdict(list)
    for group in groups:
        suites[group.label.split()[0] if group.task else group.data_hash + group.env, group.settings].append(
            group
        )
    rows = []
    for (_, settings), suite in suites.items():
        scores = [[group.scores(*of) for group in suite] for of in columns("last").values()]
        cells = [iqm_interval(tasks) if all(tasks) else "" for tasks in scores]
        if any(cells):
            rows.append([text(", ".join(group.label for group in suite)), names[settings], *cells])
    return table(["Data", "Settings", *columns("last")], rows)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="searched for finished runs")
    parser.add_argument("--out", type=Path, default=Path("report"), help="folder for report.md and figures")
    parser.add_argument("--no_figures", action="store_true")
    args = parser.parse_args()
    groups = runs.group(runs.find(args.folders))
    changed = sorted({group.settings for group in groups} - {""})
    names = {"": "shipped"} | {settings: f"S{i}" for i, settings in enumerate(changed, 1)}
    sections = [
        "# Results",
        "Cells are the mean ± standard deviation (seeds) / *the paper's score on D4RL at its full budget*. "
        "Scores are D4RL-normalised on D4RL's three tasks and returns elsewhere. D-BC is the cloned "
        "diffusion policy; Selected is the BDQL policy chosen without a simulator.",
        *(["\n".join(f"- {names[settings]}: {text(settings)}" for settings in changed)] if changed else []),
        "## Last policy, on fresh episodes",
        results(groups, "last", "score", names),
        "## Best evaluation during training",
        "The paper's definition: the maximum of many noisy evaluations, so it is biased upwards.",
        results(groups, "best", "online_score", names),
        "## That best policy, on fresh episodes",
        results(groups, "best", "score", names),
        "## Interquartile mean of the last policies",
        "Intervals are 95% stratified bootstrap, and need two or more seeds of each task.",
        aggregates(groups, names),
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    for title, figure in {} if args.no_figures else figures.draw(groups, names):
        name = f"{title.split(' (')[0].lower().replace(' ', '-')}.png"
        figure.savefig(args.out / name, dpi=90)
        sections += [f"## {title}", f"![{title}]({name})"]
    if any(group.task for group in groups):
        sections += ["## The paper's Table 1: last", published("last")]
        sections += ["## The paper's Table 1: best", published("best")]
    bdql.write_text(args.out / "report.md", "\n\n".join(sections) + "\n")
    print(results(groups, "last", "score", names), f"\nwrote {args.out / 'report.md'}", sep="\n")


if __name__ == "__main__":
    bdql.run_command(main)

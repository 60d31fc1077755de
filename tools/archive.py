"""Copy finished runs' summaries and curves, without weights, to a folder small enough to commit.

python tools/archive.py runs/paper results/paper
"""

import json
from pathlib import Path

import runs
from scripts import bdql, command_line


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for run in runs.find([args.source]):
        folder = args.out / run.dir.relative_to(args.source.resolve())
        if folder.resolve() == run.dir:
            raise bdql.UserError("the archive must go to another folder than the runs")
        if (folder / "summary.json").exists() and bdql.load(folder / "summary.json") != run.summary:
            raise bdql.UserError(f"{folder} already holds another result")
        rows = [
            {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in r.items()} for r in run.curve()
        ]
        bdql.write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        bdql.write_text(folder / "summary.json", json.dumps(run.summary) + "\n")
        print(folder)


if __name__ == "__main__":
    bdql.run_command(main)

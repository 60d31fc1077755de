"""Reads finished runs and groups those that differ in nothing but seed and algorithm."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts import bdql, read_shipped_config, script, shipped_config

# The paper's names: the script, and the prefix of its policies and log columns.
VARIANTS = {
    "BDQL": ("bdql", ""),
    "BDQL+SWA": ("bdql", "swa_"),
    "BDQL+BC": ("bdql_bc", ""),
    "BQL": ("bql_mlp", ""),
    "BQL+SWA": ("bql_mlp", "swa_"),
    "BCQ": ("bcq", ""),
}


@dataclass
class Run:
    dir: Path
    summary: dict[str, Any]

    def curve(self) -> list[dict[str, Any]]:
        """The log rows of the last stage."""
        rows = [json.loads(line) for line in (self.dir / "metrics.jsonl").read_text().splitlines()]
        return [row for row in rows if row["stage"] in ("finetune", "train")]

    def task(self) -> str:
        """The row of the paper's table that the data stands for, if any."""
        pattern = rf"(?:D4RL|rebuilt) ((?:{'|'.join(bdql.D4RL_TASKS)})-medium(?:-replay|-expert)?)(?:-v2)?"
        match = re.fullmatch(pattern, self.summary["data"]["label"])
        return match[1] if match else ""

    def settings(self) -> str:
        """All that sets the run apart from its task's shipped config."""
        algorithm, config = self.summary["algorithm"], self.summary["config"]
        name = self.task().replace("-", "_")
        name = "quickstart" if Path(config["dataset"]).name == "quickstart.npz" else name
        shipped = read_shipped_config(algorithm, name) if shipped_config(algorithm, name).exists() else {}
        base = dataclasses.asdict(script(algorithm).make_config(shipped))
        ignored = {*bdql.FREE, "seed", "env", "precision"}
        changed = [f"{k}={v}" for k, v in config.items() if k not in ignored and v != base.get(k)]
        changed += [
            f"{k}=bfloat16" for k, v in self.summary["stages"].items() if v.get("precision") == "bfloat16"
        ]
        return ", ".join(changed)


@dataclass
class Group:
    label: str
    data_hash: str
    env: str
    task: str
    settings: str
    runs: list[Run] = field(default_factory=list)

    def of(self, algorithm: str) -> list[Run]:
        return [run for run in self.runs if run.summary["algorithm"] == algorithm]

    def scores(self, algorithm: str, policy: str, key: str = "score") -> list[float]:
        results = (run.summary["policies"].get(policy, {}) for run in self.of(algorithm))
        return [result[key] for result in results if key in result]


def find(folders: list[Path]) -> list[Run]:
    paths = set()
    for folder in folders:
        if not (found := {path.resolve() for path in folder.rglob("summary.json")}):
            raise bdql.UserError(f"{folder} holds no finished run")
        paths |= found
    return [Run(path.parent, bdql.load(path)) for path in sorted(paths)]


def group(runs: list[Run]) -> list[Group]:
    groups: dict[tuple[str, ...], Group] = {}
    for run in runs:
        data, config = run.summary["data"], run.summary["config"]
        key = data["sha256"], bdql.d4rl_task(config["env"]) or config["env"], run.task(), run.settings()
        each = groups.setdefault(key, Group(data["label"], *key))
        for twin in each.of(run.summary["algorithm"]):
            if twin.summary["config"]["seed"] == config["seed"]:
                raise bdql.UserError(
                    f"{twin.dir} and {run.dir} are the same seed of one experiment; keep one"
                )
        each.runs.append(run)
    return sorted(groups.values(), key=lambda each: (each.label, each.settings))

"""Gives the tools the single-file scripts, which hold the only loader and simulator code."""

import argparse
import copy
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ALGORITHMS = ["bdql", "bdql_bc", "bql_mlp", "bcq"]

sys.path.insert(0, str(ROOT / "algorithms"))
import bdql  # noqa: E402


def script(name: str) -> Any:
    if name not in ALGORITHMS:
        raise bdql.UserError(f"unknown algorithm '{name}'{bdql.suggest(name, ALGORITHMS)}")
    return importlib.import_module(name)


def script_of(run_dir: Path) -> Any:
    """The script that trained a run."""
    return script(bdql.load(run_dir / "policy.pt")["algorithm"])


def make_stage(module: Any, name: str, config: Any, data: bdql.Tensors, agent: Any) -> bdql.Stage:
    """The stage that the script's function `name` makes, given what `train` would give it."""
    nets: dict[str, Callable[[], list[Any]]] = {
        "cloning": lambda: [agent.actor],
        "sarsa": lambda: [agent.critic, copy.deepcopy(agent.critic)],
        "modelling": lambda: [module.World(config, data)],
        "finetuning": lambda: [agent, module.World(config, data)],
        "training": lambda: [agent],
    }
    return getattr(module, name)(config, data, *nets[name]())


def command_line(doc: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def natural(text: str) -> int:
    return int(bdql.convert("an option", int, text))


def count(text: str) -> int:
    if natural(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return natural(text)


def shipped_config(algorithm: str, task: str) -> Path:
    return ROOT / "configs" / algorithm / f"{task}.yaml"


def read_shipped_config(algorithm: str, task: str) -> dict[str, Any]:
    """A config from configs/, usable from any working directory."""
    values = bdql.read_yaml(shipped_config(algorithm, task))
    if not Path(values["dataset"]).exists() and (ROOT / values["dataset"]).exists():
        values["dataset"] = str(ROOT / values["dataset"])
    return values


def flags(values: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]

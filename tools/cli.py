"""The `bdql` console command: the scripts and tools under one name."""

import argparse
import runpy
import sys
from pathlib import Path

TOOLS = {
    "sweep": "sweep.py",
    "pretrain": "pretrain.py",
    "report": "report.py",
    "archive": "archive.py",
    "collect": "collect.py",
    "convert": "convert.py",
    "inspect": "inspect_data.py",
    "evaluate": "evaluate.py",
    "export": "export.py",
    "bench": "bench.py",
}
USAGE = """bdql quickstart [ALGORITHM] [--FIELD VALUE ...]
       bdql train ALGORITHM [TASK] [--config FILE] [--FIELD VALUE ...]
       bdql TOOL ...

ALGORITHM  bdql, bdql_bc, bql_mlp or bcq
TASK       a shipped config, such as walker2d_medium_replay
TOOL       """ + ", ".join(TOOLS)


def train(words: list[str], task: str | None) -> None:
    from scripts import bdql, flags, read_shipped_config, script

    def run() -> None:
        algorithm = words.pop(0) if words and not words[0].startswith("-") else "bdql"
        module = script(algorithm)
        name = words.pop(0) if task is None and words and not words[0].startswith("-") else task
        if name and any(word.startswith("--config") for word in words):
            raise bdql.UserError(f"give either the task {name} or --config, not both")
        shipped = flags(read_shipped_config(algorithm, name)) if name else []
        module.train(module.parse_config([*shipped, *words]))

    bdql.run_command(run)


def main() -> None:
    parser = argparse.ArgumentParser("bdql", USAGE)
    parser.add_argument("command", choices=["quickstart", "train", *TOOLS], help=argparse.SUPPRESS)
    command, words = parser.parse_args(sys.argv[1:2]).command, sys.argv[2:]
    sys.path.insert(0, str(Path(__file__).parent))
    if command in TOOLS:
        sys.argv[1:] = words
        runpy.run_path(str(Path(__file__).with_name(TOOLS[command])), run_name="__main__")
    else:
        train(words, "quickstart" if command == "quickstart" else None)


if __name__ == "__main__":
    main()

"""Run algorithms x tasks x variants x seeds from one YAML file (format: docs/sweeps.md).

    python tools/sweep.py configs/sweeps/paper.yaml

Finished runs are skipped and broken ones resume, so the same command always goes on.
"""

import dataclasses
import itertools
import os
import queue
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scripts import ROOT, bdql, command_line, count, flags, read_shipped_config, script, shipped_config

KEYS = ["out", "algorithms", "tasks", "variants", "seeds", "settings"]
MAX_RUNS = 10_000


class Job(NamedTuple):
    algorithm: str
    values: dict[str, Any]

    @property
    def dir(self) -> Path:
        return Path(self.values["run_dir"])

    def command(self, **defaults: Any) -> list[str]:
        path = ROOT / "algorithms" / f"{self.algorithm}.py"
        return [sys.executable, str(path), *flags(defaults | self.values)]

    def finished(self) -> bool:
        """A finished run with other settings does not count: its script will name the change."""
        try:
            old = script(self.algorithm).make_config(bdql.load(self.dir / "summary.json")["config"])
        except bdql.UserError:
            return False
        new = dataclasses.asdict(script(self.algorithm).make_config(self.values))
        new["env"] = new["env"] or old.env
        return all(getattr(old, k) == v for k, v in new.items() if k == "dataset" or k not in bdql.FREE)


def overrides(name: str, value: Any) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise bdql.UserError(f"{name} must hold `field: value` lines")
    return value or {}


def axis(spec: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """An axis is one name, a list of names, or a mapping from names to their overrides."""
    entries = spec.get(key) or []
    names = [entries] if isinstance(entries, str) else list(entries)
    if not names or not all(isinstance(n, str) and re.fullmatch(r"\w[\w.+-]*", n) for n in names):
        raise bdql.UserError(f"'{key}' must list names made of letters, digits and . _ + -")
    return {n: overrides(n, entries[n]) if isinstance(entries, dict) else {} for n in names}


def plan(path: Path, out: str | None = None, extra: Sequence[str] = ()) -> list[Job]:
    """Every run of a sweep, checked. Runs that share pretrained stages lie far apart."""
    spec: dict[str, Any] = {"variants": "default", "out": f"runs/{path.stem}"} | bdql.read_yaml(path)
    for key in spec.keys() - set(KEYS):
        raise bdql.UserError(f"{path}: unknown key '{key}'{bdql.suggest(key, KEYS)}")
    axes = [axis(spec, key) for key in ("variants", "algorithms", "seeds", "tasks")]
    if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(axes[3]) > MAX_RUNS:
        raise bdql.UserError(f"{path} asks for more than {MAX_RUNS} runs")
    fields = {a: {each.name for each in dataclasses.fields(script(a).TrainConfig)} for a in axes[1]}
    folder = Path(out or str(spec["out"])).expanduser()
    jobs: dict[tuple[str, ...], Job] = {}
    for variant, algorithm, seed, task in itertools.product(*axes):
        shared = overrides("settings", spec.get("settings")) | axes[3][task] | axes[0][variant]
        shared |= dict(word.partition("=")[::2] for word in extra)
        values = {"cache_dir": str(folder / "pretrained")}
        if shipped_config(algorithm, task).exists():
            values |= read_shipped_config(algorithm, task)
        elif "dataset" not in shared | axes[1][algorithm]:
            raise bdql.UserError(f"the task {task} has no shipped config, so it must set `dataset`")
        # A shared setting passes over an algorithm that lacks it, if another one here has it.
        others = set().union(*fields.values()) - fields[algorithm]
        values |= {k: v for k, v in shared.items() if k not in others} | axes[1][algorithm]
        if taken := {"seed", "run_dir"} & values.keys():
            raise bdql.UserError(f"the sweep sets {taken.pop()} itself; use `seeds` and `out`")
        values |= {"seed": seed, "run_dir": str(folder / algorithm / task / variant / f"seed{seed}")}
        config = script(algorithm).make_config(values)
        same = algorithm, task, repr(dataclasses.replace(config, run_dir=""))
        jobs.setdefault(same, Job(algorithm, values))
    return list(jobs.values())


def run_locally(jobs: list[Job], workers: int | None) -> Iterator[tuple[Job, bool]]:
    gpus, cores = torch.cuda.device_count(), torch.get_num_threads()
    workers = min(workers or gpus or cores, len(jobs))
    slots: queue.Queue[int] = queue.Queue()
    for slot in range(workers):
        slots.put(slot)
    children: list[subprocess.Popen[bytes]] = []

    def run(job: Job) -> tuple[Job, bool]:
        slot = slots.get()
        device = f"cuda:{slot % gpus}" if gpus else "cpu"
        try:
            with (job.dir / "log.txt").open("ab") as log:
                command = job.command(threads=min(max(cores // workers, 1), 8), device=device)
                children.append(child := subprocess.Popen(command, stdout=log, stderr=log))
                return job, child.wait() == 0
        finally:
            slots.put(slot)

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.terminate()  # it saves a checkpoint, then exits
        pool.shutdown()


def run_on_ray(jobs: list[Job], address: str, cpus: int, gpus: float) -> Iterator[tuple[Job, bool]]:
    """Every node must see this folder, the working directory and the data at the same paths."""
    ray = bdql.need("ray")

    def run(command: list[str], cwd: str, log: str) -> bool:
        # In Ray's own worker process, so a node that dies leaves no process holding the run.
        import runpy

        os.chdir(cwd)
        with open(log, "a", buffering=1) as sys.stdout:
            sys.stderr, sys.argv = sys.stdout, command[1:]
            try:
                runpy.run_path(command[1], run_name="__main__")
            except SystemExit as stop:
                print(stop.code)
                return False
            finally:
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        return True

    ray.init(address=address)
    if gpus and not ray.cluster_resources().get("GPU"):
        print("the cluster has no GPU yet; runs will wait for one", flush=True)
    remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=5)(run)
    pending = {remote.remote(j.command(threads=cpus), os.getcwd(), str(j.dir / "log.txt")): j for j in jobs}
    while pending:
        (done,), _ = ray.wait(list(pending))
        job = pending.pop(done)
        try:
            yield job, ray.get(done)
        except ray.exceptions.RayError as error:
            with (job.dir / "log.txt").open("a") as log:
                print(error, file=log)
            yield job, False


def slurm_script(jobs: list[Job]) -> str:
    cases = [f"  {i}) exec {shlex.join(job.command())} ;;" for i, job in enumerate(jobs)]
    head = ["#!/bin/bash", f"#SBATCH --array=0-{len(jobs) - 1}", "#SBATCH --requeue"]
    return "\n".join(
        [*head, f"cd {shlex.quote(os.getcwd())}", 'case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
    )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("file", type=Path, help="a sweep file, or the name of a shipped one (paper)")
    parser.add_argument("--out", help="folder for the runs, in place of the file's")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="more shared settings")
    parser.add_argument("--workers", type=count, help="local runs at a time (default: one per GPU or core)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: auto, local or HOST:PORT")
    parser.add_argument("--cpus", type=count, default=1, help="for each run on Ray")
    parser.add_argument("--gpus", type=float, default=0, help="for each run on Ray; may be a fraction")
    parser.add_argument("--slurm", action="store_true", help="print a Slurm array script and run nothing")
    args = parser.parse_args()
    shipped = shipped_config("sweeps", args.file.name)
    every = plan(shipped if shipped.exists() and not args.file.is_file() else args.file, args.out, args.set)
    jobs = [job for job in every if not job.finished()]
    print(f"{len(every)} runs, {len(every) - len(jobs)} already finished", file=sys.stderr)
    if not jobs:
        return
    if args.slurm:
        return print(slurm_script(jobs))
    for job in jobs:
        job.dir.mkdir(parents=True, exist_ok=True)
    results = (
        run_on_ray(jobs, args.ray, args.cpus, args.gpus) if args.ray else run_locally(jobs, args.workers)
    )
    failed = []
    for i, (job, succeeded) in enumerate(results, 1):
        last_line = ["", *(job.dir / "log.txt").read_text(errors="replace").strip().splitlines()][-1]
        print(f"[{i}/{len(jobs)}] {job.dir}: {'done' if succeeded else f'FAILED: {last_line}'}", flush=True)
        failed += [] if succeeded else [str(job.dir)]
    if failed:
        raise bdql.UserError(f"{len(failed)} of {len(jobs)} runs failed (see log.txt): {', '.join(failed)}")


if __name__ == "__main__":
    bdql.run_command(main)

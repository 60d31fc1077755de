"""Records episodes and writes them in D4RL's layout."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from tqdm import tqdm

from scripts import bdql

Arrays = dict[str, np.ndarray]
Act = Callable[[np.ndarray], np.ndarray]


class Recorder:
    """An environment that keeps the steps of its current episode."""

    def __init__(self, env: Any) -> None:
        self.env, self.action_space = env, env.action_space
        self.steps: list[tuple[Any, ...]] = []

    def reset(self, seed: int) -> tuple[np.ndarray, Any]:
        self.observation, info = self.env.reset(seed=seed)
        self.steps = []
        return self.observation, info

    def step(self, action: np.ndarray) -> Any:
        before = np.array(self.observation)
        self.observation, reward, terminal, *_ = result = self.env.step(action)
        self.steps.append((before, action.ravel(), reward, terminal, False, np.array(self.observation)))
        return result

    def episode(self) -> Arrays:
        kinds = [np.float32, np.float32, np.float32, bool, bool, np.float32]
        columns = zip(bdql.KEYS, zip(*self.steps, strict=True), kinds, strict=True)
        return {key: np.array(column, kind) for key, column, kind in columns}


def join(parts: list[Arrays], rows: int | None = None) -> Arrays:
    """The first `rows` rows of the parts. Where a part or the result is cut off, that is a timeout."""
    arrays = {key: np.concatenate([part[key] for part in parts])[:rows] for key in bdql.KEYS}
    ends = np.cumsum([len(part["rewards"]) for part in parts]).clip(max=len(arrays["rewards"])) - 1
    arrays["timeouts"][ends] = ~arrays["terminals"][ends]
    return arrays


def record(act: Act, env: str, rows: int, seed: int) -> Arrays:
    """`rows` steps of a policy that maps a batch of observations to actions."""
    recorders = [Recorder(bdql.make_env(env)) for _ in range(min(32, rows // 1000 + 1))]
    episodes, recorded = [], 0
    with tqdm(desc="recording", total=rows, unit="row", mininterval=1) as bar:
        for group in itertools.count():
            bdql.rollout(act, recorders, len(recorders), bdql.subseed(seed, f"record {group}"))
            episodes += [recorder.episode() for recorder in recorders]
            recorded += sum(len(recorder.steps) for recorder in recorders)
            bar.update(min(recorded, rows) - bar.n)
            if recorded >= rows:
                break
    return join(episodes, rows)


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise bdql.UserError(f"{path} exists; delete it or choose another name")


def write(path: Path, arrays: Arrays, label: str, env: str) -> None:
    """Write .npz or HDF5. Runs and reports show `label` as the data's origin."""
    facts = bdql.make_dataset(arrays, label).facts()
    refuse_existing(path)
    contents: dict[str, Any] = arrays | {"metadata/label": label.encode(), "metadata/env": env.encode()}
    with bdql.replacing(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez_compressed(file, **contents)
        else:
            with h5py.File(file, "w") as hdf5:
                hdf5.update(contents)
    print(f"{path}: {bdql.FACTS_LINE.format(**facts)}")

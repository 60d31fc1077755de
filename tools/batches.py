"""The BCQ paper's four batches and D4RL-style sets, all recorded from the online learner."""

import functools
from collections.abc import Callable
from pathlib import Path

import online
import recording
from scripts import bdql

BCQ_BATCHES = ["final-buffer", "concurrent", "imitation", "imperfect"]
SETS = [*BCQ_BATCHES, "medium", "medium-replay", "expert", "medium-expert"]


class Behaviour:
    """Trains at most two agents, and only when a set needs them. Their checkpoints go in `folder`."""

    def __init__(
        self, env: str, steps: int, rows: int, width: int, twin: bool, seed: int, folder: Path | None = None
    ) -> None:
        @functools.cache
        def history(noise: float) -> online.History:
            settings = env, steps, noise, width, twin, seed
            checkpoint = folder / f"online-{bdql.digest(settings)[:12]}.pt" if folder else None
            return online.Training(*settings).run(checkpoint)

        self.env, self.rows, self.seed, self.history = env, rows, seed, history
        self.make: Callable[[str], recording.Arrays] = functools.cache(self.build)

    def expert(self) -> online.Snapshot:
        return max(self.history(0.1).snapshots[1:], key=lambda each: each.mean_return)

    def medium(self) -> online.Snapshot:
        """The first agent that is a third of the way from the untrained one to the expert."""
        untrained, *later = self.history(0.1).snapshots
        expert = self.expert()
        bar = untrained.mean_return + (expert.mean_return - untrained.mean_return) / 3
        return next((each for each in later if each.mean_return >= bar), expert)

    def record(self, name: str, agent: online.Snapshot, noise: float, uniform: float = 0) -> recording.Arrays:
        seed = bdql.subseed(self.seed, name)
        act = online.explorer(agent.learner, self.history(0.1).scaling, seed, noise, uniform)
        return recording.record(act, self.env, self.rows, seed)

    def build(self, name: str) -> recording.Arrays:
        recipes: dict[str, Callable[[], recording.Arrays]] = {
            "final-buffer": lambda: self.history(0.5).buffer,
            "concurrent": lambda: self.history(0.1).buffer,
            "imitation": lambda: self.record(name, self.expert(), 0),
            "imperfect": lambda: self.record(name, self.expert(), 0.3, uniform=0.3),
            "medium": lambda: self.record(name, self.medium(), 0.1),
            "medium-replay": lambda: recording.join([self.history(0.1).buffer], self.medium().step),
            "expert": lambda: self.record(name, self.expert(), 0.1),
            "medium-expert": lambda: recording.join([self.make("medium"), self.make("expert")]),
        }
        return recipes[name]()


def collect(behaviour: Behaviour, sets: list[str], folder: Path) -> None:
    paths = {name: folder / f"{name}.hdf5" for name in sets}
    for path in paths.values():
        recording.refuse_existing(path)
    folder.mkdir(parents=True, exist_ok=True)
    made = {name: behaviour.make(name) for name in paths}  # first, so that a broken run can be repeated
    for name, path in paths.items():
        recording.write(path, made[name], f"self-collected {behaviour.env} {name}", behaviour.env)

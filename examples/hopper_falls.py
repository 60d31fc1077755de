"""How a BDQL run's policies fall on hopper, and whether its critic sees the falls coming.

    python examples/hopper_falls.py runs/rebuilt/bdql/hopper_medium/default/seed0

Prints a Markdown table, with the run's dataset in the first row. Q is the critics' minimum ten steps
before a fall, and "earned" is the discounted reward of those ten steps.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
import recording
from scripts import bdql, command_line, count, script_of

WARNING = 10  # steps before a fall
MIN_HEIGHT = 0.7  # hopper also ends when its torso leans by 0.2


@torch.no_grad()
def describe(data: bdql.Dataset, judge: bdql.Policy, discount: float) -> list[str]:
    if data.next_observations is None:
        raise bdql.UserError("the dataset needs next_observations, to show how its episodes end")
    falls = np.flatnonzero(data.terminals)
    height, angle = data.next_observations[falls, :2].T
    low = height <= MIN_HEIGHT
    counts = [data.timeouts[:-1].sum(), low.sum(), (~low & (angle < 0)).sum(), (~low & (angle > 0)).sum()]
    ends = np.flatnonzero(data.terminals | data.timeouts)
    rows = np.intersect1d(falls, ends[np.diff(ends, prepend=-1) >= WARNING]) + 1 - WARNING
    if not len(rows):
        return [*map(str, counts), "", ""]
    states, actions = torch.from_numpy(data.observations[rows]), torch.from_numpy(data.actions[rows])
    q = judge.agent.critic(judge.scaling.state(states), actions).amin(-1)
    earned = data.rewards[rows[:, None] + np.arange(WARNING)] @ discount ** np.arange(WARNING)
    return [*map(str, counts), f"{q.mean():.0f}", f"{earned.mean():.0f}"]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--rows", type=count, default=50_000, help="steps to record of each policy")
    args = parser.parse_args()
    module, config = script_of(args.run_dir), bdql.load(args.run_dir / "policy.pt")["config"]
    if bdql.d4rl_task(config["env"]) != "hopper" or module.ALGORITHM == "bcq":
        raise bdql.UserError(f"{args.run_dir} is not a run of BDQL or its ablations on hopper")
    policies = {
        name: module.load_policy(args.run_dir, name) for name in ("cloning", "best", "swa_last", "last")
    }
    sets = {"the data": bdql.load_dataset(config["dataset"])}
    for name, policy in policies.items():
        sets[f"`{name}`"] = bdql.make_dataset(recording.record(policy, "hopper", args.rows, 0))
    print(
        "| Episodes of | Time limit | Too low | Leaning back | Leaning forward | Q | Earned |\n"
        + "|---" * 7
        + "|"
    )
    for name, data in sets.items():
        print("|", " | ".join([name, *describe(data, policies["last"], config["discount"])]), "|")


if __name__ == "__main__":
    bdql.run_command(main)

"""Make datasets in D4RL's layout, from a given behaviour policy or from one trained here.

python tools/collect.py rollout --policy hopper_medium-v2.hdf5 --env hopper --out data/hopper.hdf5
python tools/collect.py train --env Pendulum-v1 --steps 20000 --rows 20000 --out data/pendulum
"""

import argparse
from pathlib import Path

import h5py
import numpy as np
import torch
from threadpoolctl import threadpool_limits

import recording
from batches import SETS, Behaviour, collect
from scripts import bdql, command_line, count, natural

LAYERS = ["fc0", "fc1", "last_fc", "last_fc_log_std"]


def read_policy(path: Path) -> recording.Arrays:
    """The weights under a D4RL v2 file's metadata/policy, or the same names in an .npz."""
    names = [f"{layer}/{part}" for layer in LAYERS for part in ("weight", "bias")]
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                return {name: arrays[name] for name in names}
        with h5py.File(path) as file:
            return {name: file[f"metadata/policy/{name}"][()] for name in names}
    except Exception as error:
        raise bdql.UserError(f"{path} holds no behaviour policy: {error}") from error


def tanh_gaussian(weights: recording.Arrays, seed: int) -> recording.Act:
    random = np.random.default_rng(seed)

    def layer(name: str, x: np.ndarray) -> np.ndarray:
        return x @ weights[f"{name}/weight"].T + weights[f"{name}/bias"]

    def act(observations: np.ndarray) -> np.ndarray:
        hidden = layer("fc1", layer("fc0", observations.astype(np.float32)).clip(0)).clip(0)
        std = np.exp(layer("last_fc_log_std", hidden).clip(-20, 2))
        return np.tanh(layer("last_fc", hidden) + std * random.standard_normal(std.shape, np.float32))

    return act


def rollout(args: argparse.Namespace) -> None:
    recording.refuse_existing(args.out)
    weights = read_policy(args.policy)
    sizes = bdql.Scaling(weights["fc0/weight"].shape[1], len(weights["last_fc/bias"]))
    bdql.check_sizes(sizes, bdql.make_env(args.env), "the policy")
    with threadpool_limits(1):  # NumPy's rounding depends on its threads, and episodes amplify any change
        arrays = recording.record(tanh_gaussian(weights, args.seed), args.env, args.rows, args.seed)
    recording.write(args.out, arrays, args.label or f"rebuilt {args.env} ({args.policy.name})", args.env)


def train(args: argparse.Namespace) -> None:
    twin = args.learner == "td3"
    behaviour = Behaviour(args.env, args.steps, args.rows, args.hidden_dim, twin, args.seed, args.out)
    collect(behaviour, args.sets, args.out)


def main() -> None:
    parser = command_line(__doc__)
    commands = parser.add_subparsers(required=True)
    given = commands.add_parser("rollout", help="roll out one of D4RL's behaviour policies")
    given.add_argument("--policy", type=Path, required=True, help="D4RL v2 file, or its weights as .npz")
    given.add_argument("--out", type=Path, required=True, help=".hdf5 or .npz file to write")
    given.add_argument("--label", help="the data's name in summaries and reports")
    given.set_defaults(command=rollout)
    trained = commands.add_parser("train", help="train a behaviour agent and record it")
    trained.add_argument("--out", type=Path, required=True, help="folder for one file per set")
    trained.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="default: all")
    trained.add_argument("--steps", type=count, default=1_000_000, help="of online training")
    trained.add_argument("--hidden_dim", type=count, default=256, help="the agent's width")
    trained.add_argument("--learner", choices=["td3", "ddpg"], default="td3")
    trained.set_defaults(command=train)
    for command in (given, trained):
        command.add_argument("--env", required=True, help="D4RL task or gymnasium id")
        command.add_argument("--rows", type=count, default=1_000_000, help="in each recorded set")
        command.add_argument("--seed", type=natural, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.command(args)


if __name__ == "__main__":
    bdql.run_command(main)

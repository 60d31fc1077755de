"""Score a saved policy, and optionally film one episode.

python tools/evaluate.py runs/my-run --episodes 100 --video policy.mp4
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from scripts import bdql, command_line, count, natural, script_of


def filmable(name: str) -> Any:
    bdql.need("imageio_ffmpeg")
    env = bdql.make_env(name, render_mode="rgb_array")
    try:
        env.reset(seed=0)
        env.render()
    except Exception as error:  # each rendering library fails in its own way
        sys.unraisablehook = lambda failure: None  # gymnasium's half-made viewer fails again when deleted
        raise bdql.UserError(f"cannot render {name} (see docs/policies.md on video): {error}") from error
    return env


def film(policy: bdql.Policy, env: Any, path: Path, seed: int) -> None:
    with bdql.need("imageio.v2").get_writer(path, fps=env.metadata.get("render_fps", 30)) as video:

        def act(observations: np.ndarray) -> Any:
            video.append_data(env.render())
            return policy(observations)

        (total,) = bdql.rollout(act, [env], 1, seed)
    env.close()
    print(f"{path}: one episode, return {total:.1f}")


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--policy", default="selected", help="a name under `policies` in summary.json")
    parser.add_argument("--env", default="", help="default: the run's")
    parser.add_argument("--simulator", choices=["gymnasium", "d4rl"], help="default: the run's")
    parser.add_argument("--episodes", type=count, default=100)
    parser.add_argument("--seed", type=natural, default=0)
    parser.add_argument("--video", type=Path, help=".mp4 file to write")
    args = parser.parse_args()
    if args.video and (args.video.suffix.lower() != ".mp4" or not args.video.parent.is_dir()):
        raise bdql.UserError("--video must be an .mp4 file in a folder that exists")
    if args.video and sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    policy = script_of(args.run_dir).load_policy(args.run_dir, args.policy, args.seed)
    config = bdql.load(args.run_dir / "policy.pt")["config"]
    if (name := bdql.choose_env(args.env, config["env"])) == "none":
        raise bdql.UserError("this run had no environment: give --env")
    simulator = args.simulator or config["simulator"]
    envs = [bdql.make_env(name, simulator) for _ in range(min(args.episodes, bdql.MAX_ENVS))]
    bdql.check_sizes(policy.scaling, envs[0], "the policy")
    filmed = filmable(name) if args.video else None
    result = bdql.summarise_returns(name, bdql.rollout(policy, envs, args.episodes, args.seed))
    line = "score {score:.1f} +- {standard_error:.1f}, return {return:.1f}, {episodes} episodes"
    print(f"{args.policy} on {name} ({simulator}): {line.format(**result)}")
    if filmed:
        film(policy, filmed, args.video, args.seed)


if __name__ == "__main__":
    bdql.run_command(main)

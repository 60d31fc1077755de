"""Make the quick start's dataset: a slack, noisy hand-written controller on Reacher-v5.

python examples/quickstart_data.py reacher.npz
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))
import recording
from scripts import bdql, command_line

ENV, ROWS, NOISE = "Reacher-v5", 50_000, 0.3


def controller(observations: np.ndarray) -> np.ndarray:
    """Pull the fingertip towards the target through the arm's Jacobian, with damping."""
    shoulder, elbow = np.arctan2(observations[:, 2:4], observations[:, 0:2]).T
    forearm = 0.11 * np.stack([-np.sin(shoulder + elbow), np.cos(shoulder + elbow)], 1)
    arm = 0.1 * np.stack([-np.sin(shoulder), np.cos(shoulder)], 1) + forearm
    error = -observations[:, 8:10]
    return 10 * np.stack([(arm * error).sum(1), (forearm * error).sum(1)], 1) - 0.02 * observations[:, 6:8]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    out, random = parser.parse_args().out, np.random.default_rng(0)

    def act(observations: np.ndarray) -> np.ndarray:
        action = controller(observations) + random.normal(0, NOISE, (len(observations), 2))
        return action.clip(-1, 1).astype(np.float32)

    arrays = recording.record(act, ENV, ROWS, seed=0)
    del arrays["next_observations"]  # halves the file; the rows are in order
    recording.write(out, arrays, "self-collected Reacher-v5 (noisy controller)", ENV)


if __name__ == "__main__":
    bdql.run_command(main)

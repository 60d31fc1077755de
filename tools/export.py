"""Export a saved policy to ONNX, with its sampler and scaling, and check it under onnxruntime.

    python tools/export.py runs/my-run policy.onnx

The graph maps `observation` (batch, size), float32, to `action`. It draws its own noise, which it
also returns as `noise`; with --noise_input, the caller gives that standard normal array instead.
"""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scripts import bdql, command_line, script_of


class Graph(nn.Module):
    def __init__(self, policy: bdql.Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Tensor, noise: Tensor | None = None) -> tuple[Tensor, ...]:
        if noise is not None:
            return (self.policy.act(observation, noise),)
        noise = torch.randn(observation.shape[0], self.policy.agent.noise_dim)
        return self.policy.act(observation, noise), noise


def export(policy: bdql.Policy, noise_input: bool = False) -> bytes:
    bdql.need("onnxscript")
    example = {"observation": torch.zeros(2, len(policy.scaling.mean))}
    if noise_input:
        example["noise"] = torch.zeros(2, policy.agent.noise_dim)
    batch = {0: torch.export.Dim("batch")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Graph(policy).eval(), tuple(example.values()), input_names=list(example),
            output_names=["action"] if noise_input else ["action", "noise"],
            dynamic_shapes=[batch] * len(example), verbose=False,
        )  # fmt: skip
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the exporting machine's paths
    return model.SerializeToString()


def open_session(model: bytes) -> Any:
    runtime = bdql.need("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def differences(policy: bdql.Policy, model: bytes) -> np.ndarray:
    """For 200 observations, the gap to PyTorch's action under the same noise, in action ranges."""
    session, scaling, random = open_session(model), policy.scaling, bdql.Random(0, "export")
    observations = scaling.mean + scaling.std * random.normal(200, len(scaling.mean))
    values = {
        "observation": observations.numpy(),
        "noise": random.normal(200, policy.agent.noise_dim).numpy(),
    }
    results = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
    values |= {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}
    gaps = policy.act(observations, torch.from_numpy(values["noise"])) - torch.from_numpy(values["action"])
    return (gaps.abs() / (scaling.high - scaling.low).clamp(min=1e-30)).amax(1).numpy()


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("out", type=Path, help=".onnx file to write")
    parser.add_argument("--policy", default="selected", help="a name under `policies` in summary.json")
    parser.add_argument("--noise_input", action="store_true", help="take the noise as an input")
    args = parser.parse_args()
    if args.out.suffix.lower() != ".onnx":
        raise bdql.UserError(f"{args.out} must end in .onnx")
    policy = script_of(args.run_dir).load_policy(args.run_dir, args.policy)
    model = export(policy, args.noise_input)
    gaps = differences(policy, model)
    # Where two candidates nearly tie in value, rounding may pick the other one.
    if not np.quantile(gaps, 0.95) < 1e-4:
        raise bdql.UserError(
            f"the export differs from PyTorch by up to {gaps.max():.1e}; nothing was written"
        )
    with bdql.replacing(args.out) as file:
        file.write(model)
    print(f"{args.out}: largest difference from PyTorch {gaps.max():.1e} of the action range")


if __name__ == "__main__":
    bdql.run_command(main)

# The paper's whole protocol on D4RL, and BCQ beside it: 180 runs.
out: runs/paper
algorithms: [bdql, bdql_bc, bql_mlp, bcq]
tasks:
  - halfcheetah_medium
  - halfcheetah_medium_replay
  - halfcheetah_medium_expert
  - hopper_medium
  - hopper_medium_replay
  - hopper_medium_expert
  - walker2d_medium
  - walker2d_medium_replay
  - walker2d_medium_expert
seeds: [0, 1, 2, 3, 4]

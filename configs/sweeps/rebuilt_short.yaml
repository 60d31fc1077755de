# A tenth of each of the paper's budgets.
out: runs/rebuilt_short
algorithms:
  bdql:
  bdql_bc:
  bql_mlp:
  bcq: {steps: 100000, eval_every: 10000}
tasks:
  halfcheetah_medium: {dataset: data/halfcheetah-medium.hdf5}
  hopper_medium: {dataset: data/hopper-medium.hdf5}
  walker2d_medium: {dataset: data/walker2d-medium.hdf5}
seeds: [0, 1, 2]
settings:
  actor_steps: 100000
  critic_steps: 100000
  finetune_steps: 5000
  eval_every: 250
  final_episodes: 50

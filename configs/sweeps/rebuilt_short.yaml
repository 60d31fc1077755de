# A fraction of the paper's budget on rebuilt data: about 45 core-minutes a task.
out: runs/rebuilt_short
algorithms: [bdql, bdql_bc, bql_mlp]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
  walker2d_medium: {dataset: data/walker2d-medium.hdf5}
seeds: [0]
settings:
  actor_steps: 50000
  critic_steps: 200000
  finetune_steps: 2000
  final_episodes: 50

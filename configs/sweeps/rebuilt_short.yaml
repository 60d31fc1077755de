# A fifth of the paper's pretraining and a tenth of its fine-tuning: about one core-hour.
out: runs/rebuilt_short
algorithms: [bdql, bdql_bc, bql_mlp]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
seeds: [0]
settings:
  actor_steps: 200000
  critic_steps: 200000
  finetune_steps: 5000

# Halfcheetah's first seed of rebuilt_short, with no bfloat16. Its scores vary least.
out: runs/precision
algorithms: [bdql, bdql_bc, bql_mlp]
tasks:
  halfcheetah_medium: {dataset: data/halfcheetah-medium.hdf5}
seeds: [0]
settings:
  precision: float32
  actor_steps: 100000
  critic_steps: 100000
  finetune_steps: 5000
  eval_every: 250
  final_episodes: 50

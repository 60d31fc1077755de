# Raw or standardised states, on tuning seeds. The budget is that of `choices`, with more fine-tuning.
out: runs/normalising
algorithms: [bdql]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
variants:
  raw: {normalize_states: false}
  standardised: {normalize_states: true}
seeds: [100, 101]
settings:
  precision: float32
  actor_steps: 150000
  critic_steps: 200000
  finetune_steps: 10000
  eval_every: 250
  final_episodes: 30
  model_steps: 30000

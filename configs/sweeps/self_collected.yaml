# Hopper's other two kinds of data, self-collected (docs/results.md says how), at a tenth of the budget.
out: runs/self_collected
algorithms: [bdql]
tasks:
  hopper_medium_replay: {dataset: data/hopper/medium-replay.hdf5, env: hopper}
  # Ten times the paper's rate, so that a tenth of its updates move the policy as far.
  hopper_medium_expert: {dataset: data/hopper/medium-expert.hdf5, env: hopper, finetune_lr: 1.0e-6}
seeds: [0]
settings:
  actor_steps: 100000
  critic_steps: 100000
  finetune_steps: 5000
  eval_every: 250
  final_episodes: 50

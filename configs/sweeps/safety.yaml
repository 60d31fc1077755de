# Runs in which fine-tuning does harm, to check the selected policy (docs/policies.md has the data).
out: runs/safety
algorithms: [bdql]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
  walker2d_medium: {dataset: data/walker2d-medium.hdf5}
  halfcheetah_medium: {dataset: data/halfcheetah-small.hdf5, actor_steps: 20000, critic_steps: 20000}
  pendulum: {dataset: data/pendulum/medium.hdf5, actor_steps: 5000, critic_steps: 10000}
seeds: [0]
settings:
  actor_steps: 50000
  critic_steps: 50000
  finetune_steps: 1000
  eval_every: 0
  actor_layer_norm: false
  critic_layer_norm: false

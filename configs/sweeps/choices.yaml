# The settings that the paper leaves open, one at a time, on a tuning seed.
out: runs/choices
algorithms: [bdql]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
variants:
  plain:  # no LayerNorm: the base that the others change
  one_critic: {num_critics: 1}
  actor_layer_norm: {actor_layer_norm: true}
  eq_5_as_printed: {sampler_noise: beta, sampler_clamp: false}
  critic_layer_norm: {critic_layer_norm: true}
  both_layer_norm: {actor_layer_norm: true, critic_layer_norm: true}
  layer_norm_one_critic: {actor_layer_norm: true, critic_layer_norm: true, num_critics: 1}
  layer_norm_re_ranked: {actor_layer_norm: true, critic_layer_norm: true, act_samples: 50, eval_every: 0}
seeds: [100]
settings:
  actor_steps: 150000
  critic_steps: 200000
  finetune_steps: 3000
  eval_every: 250
  final_episodes: 30
  model_steps: 30000
  actor_layer_norm: false
  critic_layer_norm: false

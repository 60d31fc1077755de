# Do other readings of the paper stop hopper's collapse? They reuse the pretraining of `rebuilt`.
out: runs/readings
algorithms: [bdql]
tasks:
  hopper_medium: {dataset: data/hopper-medium.hdf5}
variants:
  eq_5_as_printed: {sampler_noise: beta, sampler_clamp: false}
  trained_critics_mean: {finetune_on_target: false, finetune_q: mean}
seeds: [0]
settings:
  cache_dir: runs/rebuilt/pretrained
  finetune_steps: 10000
  eval_every: 1000
  final_episodes: 10
  max_distance_ratio: 0  # no rollouts: `selected` is the clone

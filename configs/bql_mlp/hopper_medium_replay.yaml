dataset: hopper-medium-replay-v2
env: hopper-medium-replay-v2
normalize_states: false
max_grad_norm: 4

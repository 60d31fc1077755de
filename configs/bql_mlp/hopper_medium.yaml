dataset: hopper-medium-v2
env: hopper-medium-v2
normalize_states: false
max_grad_norm: 9

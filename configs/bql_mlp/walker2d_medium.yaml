dataset: walker2d-medium-v2
env: walker2d-medium-v2
normalize_states: false
max_grad_norm: 1

dataset: walker2d-medium-replay-v2
env: walker2d-medium-replay-v2
normalize_states: false
max_grad_norm: 4

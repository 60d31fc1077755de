dataset: halfcheetah-medium-replay-v2
env: halfcheetah-medium-replay-v2
normalize_states: false
max_grad_norm: 2

dataset: halfcheetah-medium-v2
env: halfcheetah-medium-v2
normalize_states: false
max_grad_norm: 9

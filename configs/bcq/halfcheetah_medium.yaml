dataset: halfcheetah-medium-v2
env: halfcheetah-medium-v2
normalize_states: false

dataset: halfcheetah-medium-replay-v2
env: halfcheetah-medium-replay-v2
normalize_states: false

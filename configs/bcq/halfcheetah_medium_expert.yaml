dataset: halfcheetah-medium-expert-v2
env: halfcheetah-medium-expert-v2
normalize_states: false

dataset: walker2d-medium-expert-v2
env: walker2d-medium-expert-v2
normalize_states: false

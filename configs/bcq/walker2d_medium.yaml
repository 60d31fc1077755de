dataset: walker2d-medium-v2
env: walker2d-medium-v2
normalize_states: false

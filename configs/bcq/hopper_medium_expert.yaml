dataset: hopper-medium-expert-v2
env: hopper-medium-expert-v2
normalize_states: false

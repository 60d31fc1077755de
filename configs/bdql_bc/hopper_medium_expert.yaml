dataset: hopper-medium-expert-v2
env: hopper-medium-expert-v2
normalize_states: false
finetune_lr: 1.0e-7

dataset: halfcheetah-medium-expert-v2
env: halfcheetah-medium-expert-v2
normalize_states: false
max_grad_norm: 7
finetune_lr: 1.0e-7

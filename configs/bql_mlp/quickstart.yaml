# A minute or two on a small dataset made by examples/quickstart_data.py. Scores are returns.
dataset: examples/quickstart.npz
env: Reacher-v5
discount: 0.9
actor_steps: 6000
critic_steps: 8000
finetune_steps: 1000
hidden_dim: 64
actor_lr: 1.0e-3
critic_lr: 1.0e-3
finetune_lr: 1.0e-4
tau: 0.02
actor_layer_norm: false
critic_layer_norm: false

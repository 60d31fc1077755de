# A minute or two on a small dataset made by examples/quickstart_data.py. Scores are returns.
dataset: examples/quickstart.npz
env: Reacher-v5
discount: 0.9
steps: 4000
eval_every: 500
vae_dim: 128
first_dim: 64
second_dim: 64

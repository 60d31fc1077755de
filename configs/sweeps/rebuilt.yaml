# The paper's full budget on the three rebuilt medium sets (docs/data.md says how to make them).
out: runs/rebuilt
algorithms:
  bdql:
  bdql_bc:
  bql_mlp:
  bcq: {steps: 300000}
tasks:
  halfcheetah_medium: {dataset: data/halfcheetah-medium.hdf5}
  hopper_medium: {dataset: data/hopper-medium.hdf5}
  walker2d_medium: {dataset: data/walker2d-medium.hdf5}
seeds: [0, 1, 2]

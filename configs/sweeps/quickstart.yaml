# Every algorithm's quick start on five seeds.
out: runs/quickstart
algorithms: [bdql, bdql_bc, bql_mlp, bcq]
tasks: [quickstart]
seeds: [0, 1, 2, 3, 4]

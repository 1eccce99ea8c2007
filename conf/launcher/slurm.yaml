kind: slurm
file: null # a YAML file with any keys of Hydra's submitit launcher; the keys below override it
partition: null
account: null
gpus_per_node: null
nodes: null
timeout_min: null

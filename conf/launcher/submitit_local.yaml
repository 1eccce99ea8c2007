# The submitit code path of launcher=slurm, without a cluster.
defaults: [slurm, _self_]

kind: submitit_local

kind: wandb
mode: ${oc.env:WANDB_MODE,offline}
project: ${oc.env:WANDB_PROJECT,fundus}
entity: null
name: null # default: the overrides
group: null # default: the sweep

pretrained: true
weights: null # a file or hf-hub:OWNER/MODEL/FILE that replaces timm's weights
licence: null # the license of those weights
dropout: 0.0
drop_path: 0.0
noise: 0.0
hidden: 0

out: /srv/screening
bundle: /srv/runs/finished/bundle
images: /srv/images
device: auto

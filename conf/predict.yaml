bundle: null
images: null
out: null
device: auto

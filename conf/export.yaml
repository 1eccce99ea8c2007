bundle: null
out: null

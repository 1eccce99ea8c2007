runs: null
out: null

# The task's cross-entropy.
label_smoothing: 0.0

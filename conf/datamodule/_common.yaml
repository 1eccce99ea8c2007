label_map: {}
split_seed: 0
split_method: null # stable or stratified; null is stable, and a stored run keeps its own
test_fraction: 0.2
val_fraction: 0.15
test_last_year: false
test_site: null
test_after: null
date_order: null # dmy or mdy, where the dates are ambiguous
split_from: null
folds: 5
fold: null
limit: {train: null, val: null, test: null, per_label: null}
exclude_poor: []
max_lost: 0.05
batch_size: 16
num_workers: auto

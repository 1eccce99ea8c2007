resamples: 2000
specificity: 0.9
prevalence: null
readers: []
subgroups: null # sex, gender, age, site and camera, where the cohort has them

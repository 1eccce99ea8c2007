defaults: [_self_, _patients@usual]

bundle: null # null: grading only
images: null # null: photographs are uploaded on the page
out: runs/serve
port: 8765 # 0 selects a free port
device: auto
# The keys below persist between starts with the same `out`.
reviewers: null # default: [reviewer]
graders: null
rule: null # adjudication (default) or majority
diagnoses: null # default: the model's disease classes
signs: null # the signs that graders mark by sector
path_pattern: null # parses the patient id from a path
patient_pattern: null # default: usual.patient_pattern

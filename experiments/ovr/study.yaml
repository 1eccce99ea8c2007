title: Five one-versus-rest detectors
paper: >-
  Development of Decision Support Software for Deep Learning-Based Automated Retinal Disease Screening Using Relatively
  Limited Fundus Photograph Data
departures:
  - Adaptation sees half of the test and external patients, so that the other half can show what it is worth.
  - Each threshold is the best Youden index inside its band of specificity.

shared:
  initial: &initial experiment=ovr_initial
  adapted: &adapted experiment=ovr_adapted target:second
  diseases: &diseases {AMD: "class:amd", DR: "class:dr", ERM: "class:erm", Glaucoma: "class:glaucoma", RVO: "class:rvo"}
  counts: &counts
    Images: metric:images
    Patients: metric:patients
    Age: metric:age
    Female, in images: metric:female
    Right eyes: metric:right_eyes
    Abnormal: metric:images only:abnormal
    AMD: metric:images has:amd
    ERM: metric:images has:erm
    DR: metric:images has:dr
    RVO: metric:images has:rvo
    Glaucoma: metric:images has:glaucoma
    Other diseases only: metric:images only:outside
    Several diagnoses: metric:images only:several
  by_disease: &by_disease
    note: >-
      The paper adapts to the very images that it scores, which is transductive. The first three rows are on all
      patients and on the two halves, so judge adaptation by its own table. The last has the paper's statistics: the
      mean of 20 class-balanced resamples give or take 1.96 deviations, and a t interval over the diseases for the mean.
    rows:
      Model: &models
        Before adaptation: *initial
        Adapted, on patients it never saw: experiment=ovr_adapted target:second only:unseen
        Adapted, transductive: experiment=ovr_adapted target:second only:seen
        Adapted, transductive, by the paper's rounds: experiment=ovr_adapted target:second only:seen interval:rounds
    columns: {<<: *diseases, Mean: ""}

tables:
  table1:
    title: The development set
    run: *initial
    rows: {Characteristic: *counts}
    columns: {Overall: "on:development", Training: "on:train", Tuning: "on:val"}
  table2:
    title: The internal test set
    note: It holds the normal images, and those with one of the five diagnoses and no other.
    run: experiment=ovr_initial only:single
    rows: {Characteristic: *counts}
    columns: {Test: ""}
  table3: {<<: *by_disease, title: AUC on the internal test set, run: "only:single metric:auroc"}
  table4: {<<: *by_disease, title: Sensitivity on the internal test set, run: "only:single metric:sensitivity"}
  table5: {<<: *by_disease, title: Specificity on the internal test set, run: "only:single metric:specificity"}
  table7:
    title: The external test set
    run: experiment=ovr_initial on:external
    rows: {Characteristic: *counts}
    columns: {External: ""}
  table8: {<<: *by_disease, title: AUC on the external test set, run: "on:external metric:auroc"}
  table_adaptation:
    title: Mean AUC before and after adaptation
    note: After means adapted and then distilled.
    run: metric:auroc
    rows:
      Test set: {Internal: "only:single", External: "on:external"}
      Patients: {Seen in adaptation (transductive): "only:seen", Never seen: "only:unseen"}
    columns:
      Before: experiment=ovr_initial
      After: *adapted
  table_softmax:
    title: Sensitivity of one softmax model, and of the five detectors
    run: only:single
    rows:
      Model:
        Softmax, top 1: experiment=ovr_softmax metric:sensitivity
        Softmax, top 2: experiment=ovr_softmax metric:top_2_sensitivity
        Detectors, before adaptation: experiment=ovr_initial metric:sensitivity
    columns: {<<: *diseases, Mean: "class:amd,dr,erm,glaucoma,rvo"}
  table_flagged:
    title: Several diagnoses, other diseases and ungradable images
    note: >-
      An image is flagged if any detector fires, so read the other rows beside the one for normal images. It is
      withheld if fundus predict would not call it normal, as too poor or out of scope. The model is
      the adapted one, on all patients, which is half transductive.
    run: *adapted
    rows:
      Share:
        Several diagnoses, at least one found: only:several metric:any_found
        Several diagnoses, each counted: only:several metric:diagnoses_found
        Several diagnoses, all found: only:several metric:all_found
        Other diseases flagged: only:outside metric:flagged
        Ungradable images flagged: only:ungradable metric:flagged
        Ungradable images withheld: only:ungradable metric:withheld
        Ungradable images flagged or withheld: only:ungradable metric:not_passed
        Abnormal images flagged: only:abnormal metric:flagged
        Abnormal or ungradable images flagged: only:not_normal metric:flagged
        Normal images flagged: only:normal metric:flagged
        Normal images withheld: only:normal metric:withheld
    columns: {Internal: "", External: "on:external"}

figures:
  figure4:
    kind: roc
    title: ROC curves of the adapted detectors
    note: Half of the patients were seen in adaptation.
    run: *adapted
    rows:
      Test set: {Internal: "only:single", External: "on:external"}
    columns: *diseases
  figure5:
    kind: heatmaps
    title: Each detector's Grad-CAM on images of its disease
    run: *adapted
    rows:
      Disease: {"{class}": "has:{class} class:{class}"}

claims:
  - says: Adaptation raises the internal AUC, on the images that it saw.
    run: metric:auroc only:single only:seen
    first: *adapted
    against: &before {Before adaptation: *initial}
  - says: Adaptation raises the external AUC, on the images that it saw.
    run: metric:auroc on:external only:seen
    first: *adapted
    against: *before
  - says: Adaptation generalises, to external patients that it never saw.
    run: metric:auroc on:external only:unseen
    first: *adapted
    against: *before
  - says: Five detectors are more sensitive than one softmax model.
    run: only:single class:amd,dr,erm,glaucoma,rvo metric:sensitivity
    first: *initial
    against:
      Softmax, top 1: experiment=ovr_softmax
      Softmax, top 2: experiment=ovr_softmax metric:top_2_sensitivity

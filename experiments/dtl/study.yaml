title: Normal or abnormal, by transfer learning from few photographs
paper: Performance of Deep Transfer Learning for Detecting Abnormal Fundus Images
departures:
  - The split is by patient, and the paper's internal validation set is our test split.
  - Poor images are found by a program and not by ophthalmologists.
  - The head has one logit in place of two, which is the same model.

shared:
  ours: &ours experiment=dtl
  sets: &sets {Internal: "", External: "on:external"}
  rivals: &rivals
    Augmented, frozen trunk: experiment=dtl_frozen
    Fine-tuned, not augmented: experiment=dtl_unaugmented
    Inception-v3 from scratch: experiment=dtl backbone=inception_v3 backbone.pretrained=false
    Inception-v3 fine-tuned: experiment=dtl backbone=inception_v3
  metrics: &metrics
    Accuracy: metric:accuracy
    Sensitivity: metric:sensitivity
    Specificity: metric:specificity
    AUC: metric:auroc
  swapped: &swapped >-
    Abnormal is positive here. The paper's "sensitivity" is the rate on normal images, so it stands under specificity,
    and its "specificity" under sensitivity.

tables:
  table1:
    title: Five approaches, on the internal test set
    note: *swapped
    rows:
      Approach: {<<: *rivals, Inception-ResNet-v2 fine-tuned: *ours}
    columns: *metrics
  table2: {kind: errors, title: "Errors by finding, for the first seed", run: *ours, rows: {Test set: *sets}}
  table3:
    title: Error rates
    note: The paper's counts add to 271, and its rates take 273.
    run: *ours
    rows: {Test set: *sets}
    columns:
      True positives: only:abnormal metric:called
      False positives: only:normal metric:called
      False negatives: only:abnormal metric:not_called
      True negatives: only:normal metric:not_called
      False-negative rate: metric:miss_rate
      False-positive rate: metric:false_alarm_rate
  table_external:
    title: Inception-ResNet-v2, internal and external
    note: *swapped
    run: *ours
    rows: {Test set: *sets}
    columns: *metrics

figures:
  figure2:
    kind: inputs
    title: Preprocessing and augmentation
    run: experiment=dtl on:train
    rows:
      Eye: {Abnormal: "only:abnormal", Normal: "only:normal"}
  figure4:
    kind: curves
    title: Training
    run: *ours
    rows:
      Curve:
        Validation accuracy: metric:val/accuracy
        Learning rate: metric:train/lr
        Training loss: metric:train/loss
        Validation loss: metric:val/loss
  figure5: {kind: roc, title: ROC curve on the internal test set, run: *ours, columns: {Internal: ""}}
  figure6: {kind: roc, title: ROC curve on the external test set, run: *ours, columns: {External: "on:external"}}
  figure7:
    kind: gallery
    title: Abnormal images, found and missed
    run: experiment=dtl only:abnormal
    rows:
      Outcome: {Found: "only:right", Missed: "only:wrong"}
    count: 5

claims:
  - says: Inception-ResNet-v2, augmented and fine-tuned, is the best approach.
    run: metric:auroc
    first: *ours
    against: *rivals
  - says: Transfer learning beats training from scratch.
    run: experiment=dtl backbone=inception_v3 metric:auroc
    first: ""
    against: {Inception-v3 from scratch: backbone.pretrained=false}

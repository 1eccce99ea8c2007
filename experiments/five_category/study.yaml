title: Normal, RVO, high myopia, glaucoma or DR
paper: Five-Category Intelligent Auxiliary Diagnosis Model of Common Fundus Diseases Based on Fundus Images
departures:
  - The split is by patient, and a validation set picks the epoch.
  - A class with under 400 training images keeps the ones that it has.

shared:
  models: &models
    Model 1: experiment=five_category_1
    Model 2: experiment=five_category_2
    Model 3: experiment=five_category_3
  classes: &classes
    Normal: class:normal
    RVO: class:rvo
    High myopia: class:myopia
    Glaucoma: class:glaucoma
    DR: class:dr
  labels: &labels
    Normal: has:normal
    RVO: has:rvo
    High myopia: has:myopia
    Glaucoma: has:glaucoma
    DR: has:dr
  confusion: &confusion
    note: Rows are the labels, and columns the model's diagnoses, in test images.
    rows:
      Label: {<<: *labels, Total: ""}
    columns: &called {<<: *classes, Total: "metric:images"}

tables:
  table1:
    title: The three models
    rows: {Model: *models}
    columns:
      Black edges removed: metric:setting.preprocess.crop
      Hidden units in the head: metric:setting.backbone.hidden
      Training images: on:train metric:images
  table2: {<<: *confusion, title: Diagnoses of model 1, run: "experiment=five_category_1 metric:called"}
  table3: {<<: *confusion, title: Diagnoses of model 2, run: "experiment=five_category_2 metric:called"}
  table4: {<<: *confusion, title: Diagnoses of model 3, run: "experiment=five_category_3 metric:called"}
  table5:
    title: Each class against the rest
    note: >-
      The paper's "AUC" is the balanced accuracy, the mean of sensitivity and specificity, and stands under that name.
      In the row for all classes, kappa and accuracy are those of the five together, and the rest are means.
    rows:
      Model: *models
      Class: {<<: *classes, All: ""}
    columns:
      Sensitivity: metric:sensitivity
      Specificity: metric:specificity
      F1: metric:f1
      Balanced accuracy: metric:balanced_accuracy
      AUROC: metric:auroc
      Kappa: metric:kappa
      Accuracy: metric:accuracy
  table6:
    title: Where images of an unseen disease land
    note: These are images of test patients whose diseases are all outside the five classes.
    run: metric:called only:outside
    rows:
      Disease: {Macular degeneration: "has:amd", Any unseen: ""}
      Model: *models
    columns: *called

figures:
  figure2: {kind: roc, title: ROC curves, rows: {Class: *classes}, columns: *models}
  figure3:
    kind: heatmaps
    title: Grad-CAM and LIME for the likeliest diagnosis, under the top three
    methods: [gradcam, lime]
    rows: {Label: *labels}
    columns: *models

claims:
  - says: Removing the black border has little effect.
    run: metric:accuracy
    first: experiment=five_category_2
    against: {Model 1: experiment=five_category_1}
    within: 0.03
  - says: The two heads give close results.
    run: metric:accuracy
    first: experiment=five_category_3
    against: {Model 2: experiment=five_category_2}
    within: 0.03
  - says: Model 2 is the best on glaucoma and DR.
    run: metric:f1 class:glaucoma,dr
    first: experiment=five_category_2
    against: {Model 1: experiment=five_category_1, Model 3: experiment=five_category_3}
  - says: Model 1 is the most sensitive to RVO and high myopia.
    run: metric:sensitivity class:rvo,myopia
    first: experiment=five_category_1
    against: {Model 2: experiment=five_category_2, Model 3: experiment=five_category_3}

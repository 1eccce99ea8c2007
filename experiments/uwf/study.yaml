title: Normal or abnormal, on ultra-wide-field photographs
paper: Retinal Disease Diagnosis Using Deep Learning on Ultra-Wide-Field Fundus Images
photographs: ultra_wide
phantoms: datamodule.view=ultra_wide
departures:
  - The split is by patient, and a validation set picks the epoch.
  - Enhancement comes before augmentation.

shared:
  methods: &methods
    Raw data: experiment=uwf_raw
    Data augmentation: experiment=uwf_augmented
    Proposed system: experiment=uwf_proposed
  models: &models
    ResNet152: backbone=resnet152
    Vision Transformer: backbone=vit_base
    InceptionResNetV2: backbone=inception_resnet_v2 outputs:2
    RegNet: backbone=regnety_160
    ConVNext: backbone=convnext_base

tables:
  table1:
    title: The published networks
    note: >-
      Parameters are counted with ImageNet's head, and InceptionResNetV2's with two classes, as the paper does. Layers
      are the convolutions and linear layers; the paper does not say what it counts.
    run: experiment=uwf_proposed
    rows: {Model: *models}
    columns:
      Size (MB): metric:megabytes
      Layers: metric:layers
      Parameters: metric:parameters
      Network at this scale: metric:network
  table2:
    title: Training settings
    run: experiment=uwf_proposed
    rows: {Model: *models}
    columns:
      Image size: metric:setting.preprocess.size
      Batch size: metric:setting.datamodule.batch_size
      Epochs: metric:setting.recipe.stages.finetune.epochs
      Learning rate: metric:setting.recipe.stages.finetune.optimizer.lr
  table3:
    title: Five backbones by three methods, on the test set
    note: F1 is weighted by support. Under each estimate is its 95% interval.
    rows: {Method: *methods, Model: *models}
    columns: {AUC: "metric:auroc", F1: "metric:f1_weighted", Kappa: "metric:kappa", Accuracy: "metric:accuracy"}
  table_pretraining:
    title: Pretrained against random weights
    note: The paper does not say when "the start of training" is. Ours is the end of the first epoch.
    run: experiment=uwf_proposed backbone=resnet152
    rows:
      Start: {ImageNet: "", Random: backbone.pretrained=false}
    columns:
      Validation AUC at the start: metric:first_val_auroc
      Validation AUC at the end: metric:last_val_auroc
      Test AUC: metric:auroc

figures:
  figure1:
    kind: inputs
    title: Photographs, enhanced and augmented
    run: experiment=uwf_proposed backbone=resnet152 on:train
    rows:
      Eye: &eyes {Abnormal: "only:abnormal", Normal: "only:normal"}
  figure4: {kind: roc, title: ROC curves for each backbone and method, rows: {Model: *models}, columns: *methods}
  figure5:
    kind: curves
    title: Loss of the proposed system
    run: experiment=uwf_proposed
    rows:
      Loss: {Training loss: "metric:train/loss", Validation loss: "metric:val/loss"}
    columns: *models
  figure6: {kind: heatmaps, title: Grad-CAM, run: experiment=uwf_proposed, rows: {Eye: *eyes}, columns: *models, count: 2}
  figure7: {kind: features, title: Feature maps, run: "experiment=uwf_proposed only:abnormal", rows: {Model: *models}}
  figure8: {kind: tsne, title: t-SNE of the test images' embeddings, run: experiment=uwf_proposed, rows: {Model: *models}}
  figure9:
    kind: gallery
    title: Predictions with their confidence
    run: experiment=uwf_proposed backbone=resnet152
    rows: {Eye: *eyes}
    count: 5
  figure10: {kind: speed, title: Inference time against parameters, run: experiment=uwf_proposed, rows: {Model: *models}}

claims:
  - says: Augmentation beats raw data, over the five backbones.
    run: metric:auroc
    first: experiment=uwf_augmented
    against: {Raw data: experiment=uwf_raw}
    over: *models
  - says: Enhancement beats augmentation alone, over the five backbones.
    run: metric:auroc
    first: experiment=uwf_proposed
    against: {Data augmentation: experiment=uwf_augmented}
    over: *models
  - says: ResNet152 is the best backbone.
    run: experiment=uwf_proposed metric:auroc
    first: backbone=resnet152
    against:
      Vision Transformer: backbone=vit_base
      InceptionResNetV2: backbone=inception_resnet_v2
      RegNet: backbone=regnety_160
      ConVNext: backbone=convnext_base
  - says: Pretrained weights beat random ones.
    run: experiment=uwf_proposed backbone=resnet152 metric:auroc
    first: ""
    against: {Random: backbone.pretrained=false}

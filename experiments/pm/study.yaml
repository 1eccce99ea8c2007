title: Stages of pathological myopia
paper: Multi-class classification of pathological myopia based on fundus photography
departures:
  - The split is by patient and comes before augmentation, and a validation set picks the epoch.
  - Images whose macula is not visible are found by a program.

shared:
  coarse: &coarse experiment=pm_coarse
  fine: &fine experiment=pm_fine data:second
  others: &others
    ResNet-18: backbone=resnet18
    ResNet-50: backbone=resnet50
    VGG: backbone=vgg16
    ViT: backbone=vit_base
    Swin-T: backbone=swin_tiny
    EfficientNet: backbone=efficientnet_b0
  metrics: &metrics
    Accuracy: metric:accuracy
    Precision: metric:ppv
    Recall: metric:sensitivity
    F1: metric:f1
    AUC: metric:auroc
  means: &means All but accuracy are means over the classes. Precision leaves out a class that is never called.
  by_class: &by_class
    note: Recall is what the paper calls a class's accuracy.
    rows:
      Class: {"{class}": "class:{class}"}
    columns: {Precision: "metric:ppv", Recall: "metric:sensitivity", F1: "metric:f1", AUC: "metric:auroc"}
  curves: &curves
    kind: curves
    rows:
      Curve:
        Training loss: metric:train/loss
        Validation loss: metric:val/loss
        Validation accuracy: metric:val/accuracy

tables:
  table1:
    title: Images of the coarse task
    run: experiment=pm_coarse metric:images
    rows:
      Class: {"{class}": "is:{class}", Total: ""}
    columns: {Training: "on:train", Validation: "on:val", Test: "on:test", All: "on:all"}
  table2:
    title: Training settings
    run: *coarse
    rows:
      Setting:
        Optimiser: metric:setting.recipe.stages.finetune.optimizer._target_
        Learning rate: metric:setting.recipe.stages.finetune.optimizer.lr
        Epochs between falls of the rate: metric:setting.recipe.stages.finetune.schedule.every
        Factor of each fall: metric:setting.recipe.stages.finetune.schedule.factor
        Weight decay: metric:setting.recipe.stages.finetune.optimizer.weight_decay
        Epochs: metric:setting.recipe.stages.finetune.epochs
        Batch size: metric:setting.datamodule.batch_size
        Image size: metric:setting.preprocess.size
        Noise: metric:setting.backbone.noise
    columns: {Value: ""}
  table3:
    title: Noise on against off, on the coarse task
    note: *means
    run: *coarse
    rows:
      Noise: {"Off": backbone.noise=0, "On": ""}
    columns: {<<: *metrics, Validation accuracy: "on:val metric:accuracy"}
  table4:
    title: Seven backbones on the coarse task
    note: *means
    run: experiment=pm_coarse backbone.noise=0
    rows:
      Model: {<<: *others, ResNet-101: "", ResNet-101 with noise: ~backbone.noise}
    columns: *metrics
  table5:
    title: Seven backbones on the fine task
    note: *means
    run: *fine
    rows:
      Model: {<<: *others, ResNet-101: ""}
    columns: *metrics
  table6: {<<: *by_class, title: Each coarse class, run: *coarse}
  table7: {<<: *by_class, title: Each fine class, run: *fine}

figures:
  figure1: &examples
    kind: gallery
    title: The coarse classes
    run: *coarse
    rows:
      Class: {"{class}": "is:{class}"}
    count: 3
  figure2: {<<: *examples, title: The fine classes, run: *fine}
  figure5a: {<<: *curves, title: Training on the coarse task, run: *coarse}
  figure5b: {<<: *curves, title: Training on the fine task, run: *fine}
  figure6a: {kind: roc, title: ROC curves on the coarse task, run: *coarse}
  figure6b: {kind: roc, title: ROC curves on the fine task, run: *fine}
  figure7a: {kind: confusion, title: Confusion on the coarse task, run: *coarse}
  figure7b: {kind: confusion, title: Confusion on the fine task, run: *fine}

claims:
  - says: Noise on the features raises the accuracy.
    run: experiment=pm_coarse metric:accuracy
    first: ""
    against: {No noise: backbone.noise=0}
  - says: ResNet-101 with noise is the best on the coarse task.
    run: experiment=pm_coarse backbone.noise=0 metric:accuracy
    first: ~backbone.noise
    against: *others
  - says: ResNet-101 is the best on the fine task.
    run: experiment=pm_fine data:second metric:accuracy
    first: ""
    against: *others

# Distill the ensemble of recipe=best into one network of the run's backbone, and keep only that student.
defaults: [best, _self_]

members:
  main: {kept: false}
  second: {kept: false}
  third: {kept: false}
  fourth: {kept: false}
  student:
    start: main
    stages:
      finetune:
        epochs: 2
        distil: {teachers: [main, second, third, fourth], weight: 0.8}
        optimizer: {lr: 2e-4}

# recipe=ovr, then two copies adapt to the target images and are distilled into a third, which is kept.
defaults: [ovr, _self_]

members:
  main: {kept: false}
  teacher_1: &teacher
    start: main
    kept: false
    stages:
      <<: &done {finetune: null, rollback_1: null, rollback_2: null, rollback_3: null, hard: null}
      adapt:
        adapt: {repeats: 2}
        epochs: 3
        keep: last
        balance: sampling
        optimizer: {_target_: torch.optim.Adam, lr: 1e-4}
        schedule: {_target_: fundus.training.schedules.one_cycle}
  teacher_2: *teacher
  student:
    start: main
    stages:
      <<: *done
      distil:
        distil: {teachers: [teacher_1, teacher_2], temperature: 2, weight: 0.5, on_target: true}
        epochs: 5
        balance: sampling
        optimizer: {_target_: torch.optim.Adam, lr: 1e-4}
        schedule: {_target_: fundus.training.schedules.one_cycle}

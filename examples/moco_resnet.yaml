# In this folder: distplug fit --config moco_resnet.yaml
# To resume, add: --ckpt_path moco_checkpoints/last.ckpt
seed_everything: 0
trainer:
  devices: 2xcpu  # or cuda:0-3
  strategy:
    class_path: lightning_distplug.DistPlugStrategy
    init_args:
      exact_train: true  # the data's batch_size is that of all devices together
      micro_batch_size: 16
      micro_batch_modules: [encoder_q, encoder_k]
  max_epochs: 10
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_distplug.BatchShuffle
      init_args: {module: encoder_k}
    - class_path: lightning_distplug.RankLogging
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: moco_checkpoints, save_last: true}
model:
  class_path: moco_resnet.ResNetMoCo
data:
  class_path: moco_resnet.Digits

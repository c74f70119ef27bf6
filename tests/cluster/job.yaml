seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: distplug
  max_epochs: 2
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_distplug.BatchShuffle
      init_args: {module: encoder}
    - class_path: lightning_distplug.GatherOutputs
    - class_path: lightning_distplug.RankLogging
      init_args: {ranks: "local:0"}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: ., save_last: true, enable_version_counter: false}

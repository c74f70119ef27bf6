# In this folder: distplug fit --config options.yaml
# The devices are given to the strategy, so a stock LightningCLI can run this file too.
seed_everything: 0
trainer:
  max_epochs: 2
  strategy:
    class_path: lightning_distplug.DistPlugStrategy
    init_args:
      devices: 2xcpu  # or cuda:0-3
      exact_eval: true
      eval_batches: auto  # or whole, or global
      exact_predict: false
      shard_streams: null  # true splits a stream that every rank reads whole, false leaves it, and null asks in training
      uneven_train: true
      exact_train: false
      micro_batch_size: null  # with exact_train, what a device takes at a time
      micro_batch_modules: []
      balance: false  # with micro_batch_size, true gives faster ranks more micro-batches
      exact_resume: true
      stall_after: 300  # seconds; null for no stall reports
      optimizations: [sharding]
      gradient_as_bucket_view: true
  callbacks:
    - class_path: lightning_distplug.BatchShuffle
      init_args:
        module: encoder
    - class_path: lightning_distplug.GatherOutputs
      init_args:
        stages: [validate, test]
    - class_path: lightning_distplug.RankLogging
      init_args:
        ranks: local:0
        others_level: ERROR
        log_dir: rank_logs
model:
  class_path: tiny_model.TinyModel
  init_args:
    width: 32
data:
  class_path: tiny_model.TinyData
  init_args:
    batch_size: 8

# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy:
    class_path: lightning_distplug.DistPlugStrategy
    init_args:
      devices: 2xcpu
      exact_eval: true
      optimizations:
      - class_path: lightning_distplug.optimizations.Recompute
        init_args:
          modules:
          - layer
      - class_path: lightning_distplug.optimizations.PowerSGD
        init_args:
          rank: 2
          start_step: 0
      - class_path: lightning_distplug.optimizations.FP16AllReduce
      - class_path: lightning_distplug.optimizations.LARS
        init_args:
          trust_coefficient: 0.001
          adapt_1d: true
      - class_path: lightning_distplug.optimizations.Sharding
      on_conflict: error
      accelerator: null
      parallel_devices: null
      cluster_environment: null
      checkpoint_io: null
      precision_plugin: null
      ddp_comm_state: null
      ddp_comm_hook: null
      ddp_comm_wrapper: null
      model_averaging_period: null
      process_group_backend: null
      timeout: 0:30:00
      start_method: popen
      output_device: null
      dim: 0
      broadcast_buffers: null
      init_sync: true
      process_group: null
      bucket_cap_mb: null
      find_unused_parameters: false
      check_reduction: false
      gradient_as_bucket_view: false
      static_graph: false
      delay_all_reduce_named_params: null
      param_to_hook_all_reduce: null
      mixed_precision: null
      device_mesh: null
      skip_all_reduce_unused_params: false
      bucket_cap_mb_list: null
      batched_grad_copy: false
      forward_sync_buffers: null
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning_distplug.BatchShuffle
    init_args:
      module: layer
      splits: 1
      seed: null
  - class_path: lightning_distplug.GatherOutputs
    init_args:
      stages:
      - validate
      - test
      - predict
      dst: cpu
  - class_path: lightning_distplug.RankLogging
    init_args:
      ranks: 0
      others_level: ERROR
      prefix: true
      log_dir: null
      warnings: true
      prints: false
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning.pytorch.demos.boring_classes.BoringModel
data: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null

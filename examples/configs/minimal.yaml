# In this folder: distplug fit --config minimal.yaml
seed_everything: 0
trainer:
  devices: 2xcpu  # or cuda:0-3
  strategy: distplug
  max_epochs: 2
  callbacks:
    - class_path: lightning_distplug.RankLogging
model:
  class_path: tiny_model.TinyModel
data:
  class_path: tiny_model.TinyData

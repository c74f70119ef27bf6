# In this folder: distplug predict --config embed_texts.yaml --data.path your_texts.txt
# If it is killed, the same command computes what is missing, on any devices.
seed_everything: 0
trainer:
  devices: 3xcpu  # or cuda:0-3
  strategy: distplug
  callbacks:
    - class_path: lightning_distplug.RankLogging
    - class_path: lightning_distplug.WriteOutputs
      init_args:
        folder: embeddings
        resume: true
model:
  class_path: embed_texts.TextEmbedder
  init_args:
    name: sentence-transformers/all-MiniLM-L6-v2
data:
  class_path: embed_texts.Lines
  init_args:
    path: ../README.md
    batch_size: 32

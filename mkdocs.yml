site_name: lightning_distplug
theme: readthedocs
strict: true
nav:
  - index.md
  - Start:
      - tutorial.md
      - guarantees.md
      - migrating.md
      - check.md
  - Evaluation:
      - evaluation.md
      - outputs.md
  - Training:
      - training.md
      - exact_training.md
      - sharded.md
      - optimizations.md
  - Running a job:
      - resuming.md
      - restarts.md
      - hangs.md
      - logging.md
      - devices.md
      - yaml.md
  - Moving data:
      - collectives.md
      - shuffle.md
  - Reference:
      - options.md
      - api.md
      - glossary.md
      - libraries.md
      - limits.md
      - benchmarks.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options: {warn_unknown_params: false}

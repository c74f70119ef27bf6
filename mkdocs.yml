site_name: lightning_distplug
theme: readthedocs
strict: true
nav:
  - index.md
  - evaluation.md
  - training.md
  - exact_training.md
  - sharded.md
  - check.md
  - outputs.md
  - hangs.md
  - collectives.md
  - shuffle.md
  - optimizations.md
  - devices.md
  - logging.md
  - yaml.md
  - libraries.md
  - migrating.md
  - limits.md
  - benchmarks.md
  - architecture.md
  - api.md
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

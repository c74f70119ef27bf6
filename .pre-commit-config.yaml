repos:
  - repo: local
    hooks:
      # ruff's version is the one in .ci/run.
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff==0.17.8]
        types: [python]
      - id: lint-imports
        name: import rules
        entry: lint-imports --no-cache
        language: python
        additional_dependencies: [import-linter>=2.6]
        files: ^(lightning_distplug/|pyproject\.toml)
        pass_filenames: false

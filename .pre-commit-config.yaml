# The checks of `make lint`, with the tools that it installs into .venv.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and clang-format
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, c++, c, toml]

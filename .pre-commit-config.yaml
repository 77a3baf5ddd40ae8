# The quick checks of .ci/run, with the tools that `scripts/setup --dev` installs.
# Turn them on with: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^imagebuild/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^imagebuild/.*\.py$
        pass_filenames: false
      - id: rendered
        name: dockerfiles/ is current
        entry: .venv/bin/imagebuild render --check
        language: system
        files: ^(imagebuild/|dockerfiles/|matrix\.)
        pass_filenames: false

site_name: jagrec
nav:
  - index.md
  - Tutorials:
      - getting-started.md
      - tutorial-retrieval.md
      - tutorial-own-model.md
      - tutorial-training-loop.md
      - examples.md
  - How to:
      - data.md
      - training.md
      - ranking.md
      - retrieval.md
      - own-models.md
      - serving.md
      - updates.md
      - http.md
      - migration.md
      - sharding.md
      - pipelines.md
      - planning.md
      - checkpoints.md
      - trainers.md
      - id-maps.md
      - large-tables.md
      - tuning.md
      - gpu.md
  - Reference:
      - command-line.md
      - settings.md
      - file-formats.md
      - stored-formats.md
      - collections.md
      - optimizers.md
      - models.md
      - metrics.md
      - operators.md
      - pytorch-tools.md
      - api.md
  - Project:
      - performance.md
      - platforms.md
      - compatibility.md
      - architecture.md
      - contributing.md
exclude_docs: settings.py
theme:
  name: mkdocs
  highlightjs: false # It would be fetched from a CDN.
use_directory_urls: false # So that site/index.html opens without a server.
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_toc_entry: false
            show_if_no_docstring: true
            show_signature_annotations: true
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

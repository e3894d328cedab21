site_name: jagrec
nav:
  - index.md
  - Start:
      - getting-started.md
      - examples.md
      - migration.md
  - Command line:
      - data.md
      - command-line.md
      - settings.md
      - tuning.md
      - serving.md
  - Library:
      - collections.md
      - optimizers.md
      - pytorch-tools.md
      - models.md
      - id-maps.md
      - sharding.md
      - planning.md
      - checkpoints.md
      - large-tables.md
      - gpu.md
      - api.md
  - Project:
      - performance.md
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

site_name: fabric-pg
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - troubleshooting.md
  - plugin.md
  - checks.md
  - insight.md
  - commands.md
  - groups.md
  - operations.md
  - failures.md
  - gpus.md
  - commits.md
  - recovery.md
  - networking.md
  - process.md
  - limits.md
  - tested.md
  - performance.md
  - reference.md
  - design.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__(getitem|enter|exit|call)__$"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

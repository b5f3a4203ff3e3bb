site_name: patchlight
site_description: From H&E whole-slide images to slide predictions and patch heatmaps
# Pages are plain .html files, so that they can be read from a disk. Search needs a web server.
use_directory_urls: false

theme:
  name: material
  # The theme's own fonts would come from Google. The site fetches nothing from the network.
  font: false
  palette:
    primary: deep purple
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

extra_css: [site.css]

nav:
  - Home: index.md
  - A first run:
      - Walk-through: first-run.md
      - tables.md
      - cohorts.md
  - Batch extraction:
      - slides.md
      - encoders.md
      - features.md
  - Training and comparing:
      - training.md
      - models.md
      - tasks.md
      - predicting.md
  - Heatmaps for pathologists:
      - heatmaps.md
      - figures.md
  - The cluster:
      - cluster.md
  - Add-ons:
      - reviews.md
      - explore.md
      - dicom.md
      - drift.md
  - Reference:
      - results.md
      - limits.md
      - outputs.md
      - options.md
      - python.md
      - api.md
      - metrics.md
      - cautions.md
      - glossary.md
  - Contributing:
      - architecture.md

# The scripts that generate pages are no part of the site.
exclude_docs: |
  *.py
  __pycache__/

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/api_keywords.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list

watch: [patchlight]

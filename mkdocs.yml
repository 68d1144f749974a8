site_name: chestlab
site_description: Train and evaluate models of chest CT and X-ray
use_directory_urls: false  # so that the site also opens from the disk

theme:
  name: material
  font: false  # the theme's fonts would come from the network
  features: [navigation.tabs, navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # read the source, and import nothing
            heading_level: 3
            show_root_heading: true
            show_if_no_docstring: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Data:
          - guides/data.md
          - guides/public-sets.md
          - guides/sets.md
          - guides/audit.md
      - Training:
          - guides/training.md
          - guides/lungs.md
          - guides/backbones.md
          - guides/scans.md
          - guides/findings.md
          - guides/numbers.md
          - guides/pretraining.md
          - guides/tuning.md
          - guides/studies.md
      - Using a model:
          - guides/evaluating.md
          - guides/reviewing.md
          - guides/publishing.md
          - guides/predicting.md
          - guides/hospitals.md
      - Clusters and W&B:
          - guides/clusters.md
          - guides/wandb.md
          - guides/sharing.md
      - Extending:
          - guides/python.md
          - guides/extending.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/files.md
      - How data is read:
          - reference/tables.md
          - reference/images.md
          - reference/sets.md
          - reference/splits.md
      - How the methods work:
          - reference/runs.md
          - reference/searches.md
          - reference/models.md
          - reference/backbones.md
          - reference/intervals.md
          - reference/methods.md
  - Evidence:
      - evidence/index.md
      - evidence/accuracy.md
      - evidence/hospitals.md
      - evidence/review.md
      - evidence/lungs.md
      - evidence/pretraining.md
      - evidence/tasks.md
      - evidence/robust.md
      - evidence/tuning.md
      - evidence/papers.md
      - evidence/data.md
      - evidence/duplicates.md
      - evidence/intervals.md
      - evidence/performance.md
      - evidence/tested.md
  - Development: development.md

site_name: jaxnll
nav:
  - index.md
  - tutorial-research.md
  - tutorial-forecast.md
  - theory.md
  - training-loop.md
  - projected-loss.md
  - fitting.md
  - evaluation.md
  - uncertainty.md
  - default-fit.md
  - command-line.md
  - research-configs.md
  - tables.md
  - families.md
  - predictions.md
  - migrating.md
  - accuracy.md
  - performance.md
  - results.md
  - scaling.md
  - saved-models.md
  - architecture.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3

# Read by Zensical. docs/build.py gathers the pages, and runs it.
site_name: pyrocrl
site_description: Causal representation learning on Pyro
docs_dir: build/docs
site_dir: site
strict: true

theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]
extra_css: [style.css]
extra:
  # Written by docs/build.py. With this in its name, it replaces a script that would come from the internet.
  polyfills: [no-iframe-worker.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/build.py:Completed"]
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Worked studies:
      - studies/calibration.md
      - studies/drug_pairs.md
      - studies/doses.md
      - studies/gestures.md
      - studies/own_model.md
      - studies/images.md
  - Basics: [methods.md, mathematics.md, estimators.md, own-data.md, command-line.md, diagnostics.md, posteriors.md]
  - Without labels: [independent-support.md, unlabelled.md, real-measurements.md, curved.md]
  - With labels: [interventions.md, screens.md, queries.md, batches.md, domains.md, images.md]
  - Sequences: [switching.md, recordings.md]
  - Going further: [scale.md, pyro.md, signatures.md]
  - API reference:
      - Overview: api.md
      - api/estimators.md
      - api/signatures.md
      - api/diagnostics.md
      - api/metrics.md
      - api/plots.md
      - api/datasets.md
      - api/models.md
      - api/inference.md
      - api/geometry.md
  - The project: [benchmarks.md, data.md, architecture.md, changelog.md]

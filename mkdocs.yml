site_name: lossax
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            separate_signature: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - Manual:
      - lab.md
      - quantize.md
      - kbfgs.md
      - full-batch.md
      - rbm.md
      - landscape.md
      - curvature.md
      - rk2.md
      - porting.md
      - composing.md
      - scaling.md
      - benchmarks.md
  - Results:
      - results/lab.md
      - results/kbfgs.md
      - results/race.md
      - results/pinn.md
      - results/rbm.md
      - results/landscape.md
  - Reference: [reference/lab.md, reference/kbfgs.md, reference/rbm.md, reference/landscape.md]
  - development.md

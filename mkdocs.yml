site_name: ptfile
site_description: Open, check and convert PyTorch checkpoints, without PyTorch
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
extra_css: [site.css]
hooks: [scripts/mkdocs_hooks.py]
markdown_extensions:
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Look inside:
      - Inspect a checkpoint: inspecting.md
      - Open it in Python: opening.md
      - When a file will not load: troubleshooting.md
  - Convert and publish:
      - Convert a checkpoint: converting.md
      - Publish a model: publishing.md
      - Decode a quantized model: quantized.md
      - When ptfile refuses: refusals.md
  - Change a model:
      - Fold an adapter: adapters.md
      - Merge models: merging.md
      - Select, rename and transpose: renaming.md
      - Drop layers and set values: editing.md
  - Move to another program:
      - Fill a template: templates.md
      - Compare, and learn a conversion: matching.md
      - Write a map: maps.md
      - Port to Flax or MLX: porting.md
  - Check:
      - Check for damage and code: checking.md
      - Hash a model: hashing.md
      - Test your own reader: testing-readers.md
  - Work at scale:
      - Read and write URLs: remote.md
      - Work on many files: many-files.md
  - Look up:
      - Commands and flags: reference.md
      - Python API: api.md
      - Formats: formats.md
      - Limits: limits.md
      - Glossary: glossary.md
      - Performance: performance.md
  - The project:
      - Changelog: CHANGELOG.md
      - Security: SECURITY.md
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md

site_name: Benday
site_description: Fine-tune models on an ordinary computer, without PyTorch
site_dir: build/site
exclude_docs: tools/

theme:
  name: material
  font: false # the site then loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/text-classifier.md
      - tutorials/chat-model.md
      - tutorials/embeddings.md
      - tutorials/image-classifier.md
      - tutorials/speech.md
      - tutorials/questions.md
      - tutorials/images-with-text.md
      - tutorials/onnx-file.md
      - tutorials/python-model.md
  - Guides:
      - Planning a job:
          - guides/choosing-a-model.md
          - guides/what-fits.md
      - Fine-tuning:
          - guides/data.md
          - guides/lora.md
          - guides/runs.md
          - guides/evaluating.md
          - guides/training-loop.md
      - Beyond supervised tuning:
          - guides/preferences.md
          - guides/rewards.md
          - guides/distillation.md
      - Using the result:
          - guides/generation.md
          - guides/exporting.md
          - guides/gguf.md
      - Troubleshooting:
          - guides/out-of-memory.md
          - guides/too-slow.md
          - guides/loss-does-not-fall.md
      - Coming from another tool:
          - guides/from-transformers.md
          - guides/exporting-from-pytorch.md
          - guides/from-popart.md
      - Other hardware:
          - guides/gpu.md
          - guides/several-machines.md
          - guides/c-export.md
      - Extending:
          - guides/own-ops.md
  - Reference:
      - Interfaces:
          - reference/commands.md
          - reference/python-api.md
          - reference/nn.md
          - reference/combinations.md
      - Tasks and data:
          - reference/tasks.md
          - reference/data-formats.md
          - reference/chat-data.md
          - reference/speech.md
          - reference/images-with-text.md
          - reference/batches.md
          - reference/results.md
      - Models:
          - reference/pretrained-models.md
          - reference/onnx-models.md
          - reference/operators.md
          - reference/gguf.md
          - reference/generation.md
      - Files:
          - reference/output-folders.md
          - reference/checkpoints.md
          - reference/stored-formats.md
      - Speed and memory:
          - reference/performance.md
          - reference/memory.md
          - reference/precision.md
          - reference/patterns.md
          - reference/platforms.md
  - Internals:
      - internals/compiler.md
      - internals/design.md
      - internals/extending.md
      - internals/cuda.md

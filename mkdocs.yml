site_name: vpkernels
theme: readthedocs
hooks: [docs/pages.py]
exclude_docs: "*.py*"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: index.md
  - Using it on your model: using.md
  - Intervals and prediction sets: conformal.md
  - Serving: serving.md
  - What the converter follows: noise.md
  - Supported ops and stored formats: api.md
  - API reference: reference.md
  - The method: method.md
  - The kernels: kernels.md
  - Performance: performance.md
  - Experiments: experiments.md

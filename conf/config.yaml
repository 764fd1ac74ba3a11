# Later entries win, and the command line wins over all. `schema` and `saved` are supplied by flows/config/composition.py.
defaults:
  - schema
  - target: onnxruntime
  - calibration: auto
  - refine: auto
  - search: none
  - train: none
  - verify: auto
  - saved
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null
  job:
    chdir: false

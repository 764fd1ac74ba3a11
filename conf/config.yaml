# Later entries win, and the command line wins over all. flows/config/primary.py adds the schema and the user's file.
defaults:
  - target: onnxruntime
  - calibration: auto
  - refine: auto
  - search: none
  - train: none
  - verify: auto
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  run:
    dir: ${output_dir}
  sweep:
    dir: ${hydra.run.dir}
    subdir: "" # The trial's name.
  output_subdir: null
  job:
    chdir: false

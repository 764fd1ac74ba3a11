# @package _global_
# 8 bits with no float fallback, for hardware that has none, trained with LSQ.
defaults:
  - override /train: lsq
overrides:
  - {op_type: Conv, precision: w8a8}
search:
  floor_db: null

format_version: 1
model:
  path: '/released/model.onnx'
  trust: false
  name: null
data:
  path: '/released/data.npz'
  samples: 128
  batch_size: 8
  fill: {}
  loader:
    '_target_': null
  resize: auto
  crop: null
  interpolation: bilinear
  pixel_max: 1.0
  mean: null
  std: null
  channel_order: rgb
  layout: auto
  columns: null
  label_column: null
  tokenizer: null
  max_length: null
  text_unit: auto
  sample_rate: 16000
  seconds: 10.0
  standardize: null
eval:
  path: null
  resize: null
  crop: null
  score: auto
  output: null
  higher_is_better: true
precision: w8a8
overrides: []
calibration:
  method: auto
  percentile: 99.99
refine:
  method: auto
  reconstruct: true
search:
  method: none
  objective: size
  floor_db: 20.0
  margin_db: null
train:
  method: pact
  steps: 5
  max_minutes: null
  weights: null
  activations: null
  scope: auto
  drop: 0.0
  batch_size: 8
  weight_rate: 0.002
  scale_rate: 0.003
  clip_penalty: 0.3
  task_weight: 0.002
  augment: true
  bfloat16: true
  cache_mb: 2048
export:
  opset: null
  encodings: null
verify:
  method: auto
  threads: 1
gate:
  min_sqnr_db: 30.0
  max_drop: null
  min_speedup: null
  max_size_mb: null
placement:
  load: null
  dispatch: null
  calibrate: null
  refine: null
  search: null
  train: null
  export: null
  verify: null
  wait_seconds: 300.0
seed: 0
device: auto
output_dir: '/released/searched'
target:
  name: onnxruntime-avx2
  runtime: onnxruntime
  precisions:
  - w8a8
  weights:
    symmetric: true
    signed: true
    per_channel: true
    power_of_two: false
    block_size: null
    limits:
    - -64
    - 63
  activations:
    symmetric: false
    signed: false
    per_channel: false
    power_of_two: false
    block_size: null
    limits: null
  edge_bits: null
  edge_share: 1.0
  table_bits: null
  integer_kernels: true
  rules:
  - ops:
    - Conv
    ports:
    - input
    - weight
    - bias
    - output
    always: false
    dynamic: false
    blocks: false
    per_tensor: false
    least_bits: null
    fuses:
    - Relu
    - Clip
    constraint: null
    fixed_range: null
  - ops:
    - Gemm
    - MatMul
    ports:
    - input
    - weight
    - bias
    always: false
    dynamic: true
    blocks: false
    per_tensor: false
    least_bits: null
    fuses: []
    constraint: null
    fixed_range: null
  - ops:
    - ConvTranspose
    - Gather
    - GRU
    - LSTM
    - MatMul
    - RNN
    ports:
    - weight
    always: false
    dynamic: false
    blocks: false
    per_tensor: false
    least_bits: null
    fuses: []
    constraint: null
    fixed_range: null
  - ops:
    - Add
    ports:
    - input
    - output
    always: false
    dynamic: false
    blocks: false
    per_tensor: false
    least_bits: null
    fuses:
    - Relu
    - Clip
    constraint: null
    fixed_range: null
  - ops:
    - AveragePool
    - Concat
    - GlobalAveragePool
    - LeakyRelu
    - Mul
    - Sigmoid
    ports:
    - input
    - output
    always: false
    dynamic: false
    blocks: false
    per_tensor: false
    least_bits: null
    fuses: []
    constraint: null
    fixed_range: null
  - ops:
    - Flatten
    - Gather
    - MaxPool
    - Reshape
    - Resize
    - Slice
    - Split
    - Squeeze
    - Transpose
    - Unsqueeze
    ports:
    - input
    - output
    always: false
    dynamic: false
    blocks: false
    per_tensor: false
    least_bits: null
    fuses: []
    constraint: same_as_input
    fixed_range: null

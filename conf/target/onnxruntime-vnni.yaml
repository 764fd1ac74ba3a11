# ONNX Runtime on x86 with VNNI: as onnxruntime, with full-range weights, which saturate on other x86 processors.
name: onnxruntime-vnni
runtime: onnxruntime
precisions: [w8a8, w8a16, w4a8, w2, w4, w8, fp16]
weights: {symmetric: true, signed: true, per_channel: true, block_size: 32}
activations: {symmetric: false, signed: false}
edge_bits: 8
edge_share: 0.1
small_share: 0.02
table_bits: 8
rules:
  - {ops: [Conv], ports: [input, weight, bias, output], fuses: [Relu, Clip]}
  # MatMulNBits.
  - {ops: [Gemm, MatMul], ports: [weight], blocks: true}
  # These two kernels can write float, which saves a quantization.
  - {ops: [Gemm, MatMul], ports: [input, weight, bias], dynamic: true}
  # DynamicQuantizeLSTM, which has no static form.
  - {ops: [LSTM], ports: [input, weight], dynamic: true}
  # No integer kernel, so only the storage shrinks.
  - {ops: [ConvTranspose, Gather, GRU, LSTM, MatMul, RNN], ports: [weight]}
  - {ops: [Add], ports: [input, output], fuses: [Relu, Clip]}
  - {ops: [AveragePool, Concat, GlobalAveragePool, LeakyRelu, Mul, Sigmoid], ports: [input, output]}
  - {ops: [HardSigmoid], ports: [input, output], fixed_range: [0, 1]}
  - ops: [Flatten, Gather, MaxPool, Reshape, Resize, Slice, Split, Squeeze, Transpose, Unsqueeze]
    ports: [input, output]
    constraint: same_as_input

# ONNX Runtime with 7-bit weights, which cannot saturate in whatever order a kernel pairs them.
name: onnxruntime-avx2
runtime: onnxruntime
precisions: [w8a8]
weights: {symmetric: true, signed: true, per_channel: true, limits: [-64, 63]}
activations: {symmetric: false, signed: false}
rules:
  - {ops: [Conv], ports: [input, weight, bias, output], fuses: [Relu, Clip]}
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

# ONNX Runtime on Arm, whose fastest kernels take int8 activations and int8 weights.
name: onnxruntime-arm
runtime: onnxruntime
precisions: [w8a8, fp16]
weights: {symmetric: true, signed: true, per_channel: true}
activations: {symmetric: false, signed: true}
rules:
  - {ops: [Conv], ports: [input, weight, bias, output], fuses: [Relu, Clip]}
  # These two kernels can write float, which saves a quantization.
  - {ops: [Gemm, MatMul], ports: [input, weight, bias]}
  # No integer kernel, so only the storage shrinks.
  - {ops: [ConvTranspose, Gather, GRU, LSTM, MatMul, RNN], ports: [weight]}
  - {ops: [Add], ports: [input, output], fuses: [Relu, Clip]}
  - {ops: [AveragePool, Concat, GlobalAveragePool, LeakyRelu, Mul, Sigmoid], ports: [input, output]}
  - {ops: [HardSigmoid], ports: [input, output], fixed_range: [0, 1]}
  - ops: [Flatten, Gather, MaxPool, Reshape, Resize, Slice, Split, Squeeze, Transpose, Unsqueeze]
    ports: [input, output]
    constraint: same_as_input

# TensorRT's explicit quantization: signed and symmetric, on the inputs of layers only, with float biases.
name: tensorrt
runtime: tensorrt
precisions: [w8a8, fp8, w4, fp16]
weights: {symmetric: true, signed: true, per_channel: true, block_size: 64}
activations: {symmetric: true, signed: true}
rules:
  - {ops: [Gemm, MatMul], ports: [weight], blocks: true}
  # INT4 exists only in blocks.
  - {ops: [Conv, ConvTranspose, Gemm, MatMul], ports: [input, weight], least_bits: 8}
  - {ops: [Gather, MatMul], ports: [weight], least_bits: 8}
  # With its other input quantized, a residual Add runs inside the Conv before it.
  - {ops: [Add], ports: [skip]}

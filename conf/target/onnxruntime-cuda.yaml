# ONNX Runtime's CUDA provider. It fuses no int8 layers, so it gains from float16 and from weights in blocks.
name: onnxruntime-cuda
runtime: onnxruntime-cuda
precisions: [fp16, w4, w8]
weights: {symmetric: true, signed: true, per_channel: true, block_size: 32}
activations: {symmetric: true, signed: true}
table_bits: 8
rules:
  # MatMulNBits.
  - {ops: [Gemm, MatMul], ports: [weight], blocks: true}
  # Only the storage shrinks.
  - {ops: [Conv, ConvTranspose, Gather, Gemm, GRU, LSTM, MatMul, RNN], ports: [weight], least_bits: 8}

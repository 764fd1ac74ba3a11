# Qualcomm's NPU (HTP). It may have no float kernels, so every op gets encodings.
name: qnn
runtime: qnn
precisions: [w8a8, w8a16, w4a8]
whole_graph: true
weights: {symmetric: true, signed: true, per_channel: true}
activations: {symmetric: false, signed: false}
rules:
  - {ops: [Conv, ConvTranspose, Gemm], ports: [input, weight, bias, output], fuses: [Relu, Clip]}
  - {ops: [MatMul], ports: [input, weight, output], fuses: [Relu, Clip]}
  # Of two 16-bit activations, the provider would itself bring the second down to 8 bits.
  - {ops: [MatMul], ports: [input, output], second_input_bits: 8}
  - {ops: [GroupNormalization, InstanceNormalization, LayerNormalization], ports: [input, bias, output], second_input_bits: 8}
  - {ops: [Gather], ports: [weight, output], per_tensor: true, least_bits: 8}
  - {ops: [Add], ports: [input, output], fuses: [Relu]}
  - {ops: [HardSigmoid, Sigmoid, Softmax], ports: [input, output], fixed_range: [0, 1]}
  # The 16-bit kernel writes this range, whatever the encoding says.
  - {ops: [Tanh], ports: [input, output], fixed_range: [-1, 1]}
  - ops: [DepthToSpace, Expand, Flatten, Gather, GatherElements, GatherND, GlobalMaxPool, MaxPool, Pad, ReduceMax, ReduceMin,
      Reshape, Resize, Slice, SpaceToDepth, Split, Squeeze, Tile, Transpose, Unsqueeze]
    ports: [input, output]
    constraint: same_as_input
  - ops: [Abs, AveragePool, Clip, Concat, Cos, Div, Einsum, Elu, Exp, Gelu, Gemm, GlobalAveragePool,
      GridSample, HardSwish, LeakyRelu, Log, LogSoftmax,
      LpNormalization, Max, Min, Mul, Neg, Pad, Pow, PRelu, Reciprocal, ReduceL2, ReduceMean, ReduceSum, Relu, Resize, Sin,
      Softplus, Sqrt, Sub, Where]
    ports: [input, output]

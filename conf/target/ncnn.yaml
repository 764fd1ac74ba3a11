# ncnn's int8 layers. Each quantizes its own input, to -127..127, and has a float bias. All else computes in float.
name: ncnn
runtime: ncnn
precisions: [w8a8]
weights: {symmetric: true, signed: true, per_channel: true, limits: [-127, 127]}
activations: {symmetric: true, signed: true, limits: [-127, 127]}
rules:
  # Convolution, ConvolutionDepthWise and InnerProduct.
  - {ops: [Conv, Gemm, MatMul], ports: [input, weight]}

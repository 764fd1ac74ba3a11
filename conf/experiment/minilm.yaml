# @package _global_
# A sentence encoder, calibrated on the sentences beside this file. data.path=FILE uses your own text instead.
model:
  path: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
data:
  path: ${packaged:experiment/sentences.txt}
  tokenizer: Xenova/all-MiniLM-L6-v2

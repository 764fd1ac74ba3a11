method: gptq

method: bias_correction

method: smoothing

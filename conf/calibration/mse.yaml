method: mse

method: equalization

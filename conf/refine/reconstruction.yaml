method: reconstruction

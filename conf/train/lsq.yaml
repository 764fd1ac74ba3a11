method: lsq

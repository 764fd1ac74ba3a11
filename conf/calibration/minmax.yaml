method: minmax

method: percentile

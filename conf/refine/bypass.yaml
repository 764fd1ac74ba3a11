method: bypass

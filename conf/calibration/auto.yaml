method: auto

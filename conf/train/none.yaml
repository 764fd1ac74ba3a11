method: none

method: dynamic

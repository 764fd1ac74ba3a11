"""Work that runs in a process of its own: each function takes and returns plain JSON."""

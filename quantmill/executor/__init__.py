"""Running graphs in torch."""

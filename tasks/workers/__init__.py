"""Work pools and devices."""

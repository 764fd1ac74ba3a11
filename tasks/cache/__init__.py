"""The stage cache: content keys, on this host and shared between hosts."""

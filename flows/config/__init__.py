"""From a command line, a saved file and Hydra's groups to settings."""

"""How a model is run for its job: from its outputs to boxes and transcripts, and the loop that generates text."""

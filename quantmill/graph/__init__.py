"""Loading a model, and the frozen graph that every stage reads."""

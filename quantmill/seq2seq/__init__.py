"""Models of an encoder and a decoder, such as Whisper and T5: each file's samples, their folder, and generation."""

"""One reader a format, from the user's files or objects to samples."""

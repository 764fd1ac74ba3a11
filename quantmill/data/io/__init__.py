"""What the readers share: parsing of files, folders and labels."""

"""`watch`: continuous training in rounds."""

"""Trained weights in the forms that other runtimes read, each checked as it was written."""

"""Arguments in, a library call, tables and progress out."""

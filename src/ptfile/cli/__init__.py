"""The command line: a thin face on the library, and the only code that prints."""

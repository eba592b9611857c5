"""Sources and targets behind a URL, through fsspec."""

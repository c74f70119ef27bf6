"""One file for each outside library that needs special care. None of them is required, or imported first here."""

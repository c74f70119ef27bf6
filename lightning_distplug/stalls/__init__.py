"""Say which rank holds up a job that has stopped moving."""

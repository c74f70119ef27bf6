"""A file for each technique, and what several of them share. Nothing here knows how a plan is applied."""

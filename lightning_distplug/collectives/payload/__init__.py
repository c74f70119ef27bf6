"""What travels: nested data as leaves, and leaves as bytes. Nothing here talks to other ranks."""

"""What all ops share. Nothing here knows any op."""

"""What the converters share, whichever cell they convert. None of the other libraries is imported."""

"""What a method is made of, and the one loop that runs it."""

"""What a run keeps in its folder, and the checks made when that is read."""

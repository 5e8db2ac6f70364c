"""The device mesh, and the operations that every platform shares."""

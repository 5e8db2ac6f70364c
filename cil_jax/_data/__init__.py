"""Finding images, decoding them, and feeding them to the devices."""

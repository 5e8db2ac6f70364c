"""From a file's bytes to a network's input: decoding, cropping and augmentation."""

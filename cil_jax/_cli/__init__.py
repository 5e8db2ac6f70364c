"""The command line: flags in, text and an exit status out."""

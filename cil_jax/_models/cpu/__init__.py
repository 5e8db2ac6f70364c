"""Everything that is specific to the CPU. Nothing here is chosen on an accelerator."""

"""Files and checkpoints, on local disks and in object stores."""

"""Tools that change how a function runs its layers: `swap`, `freeze`, `fuse` and `explain`."""

"""Each function measures one program on one job, in a process of its own."""

"""The `vpkernels bench` command, and the cases and timers that it shares with the folder bench/."""

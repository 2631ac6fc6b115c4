"""The running process: its terminal, its compiled programs, and the cluster that it joins."""

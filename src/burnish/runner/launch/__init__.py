"""Give a job its devices, and start its ranks on this machine or on Ray."""

"""`warmturn-server check-gpu`: measures a GPU and checks it against the CPU, on models that it makes up."""

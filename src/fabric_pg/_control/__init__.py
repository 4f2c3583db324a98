"""The control plane: who is alive, who failed first, who is late. It speaks JSON over the job's own store."""

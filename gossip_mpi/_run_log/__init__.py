"""Writes and reads run logs. Reading needs neither torch nor MPI."""

"""The resources of a job: memory, threads, MPI ranks and progress output."""

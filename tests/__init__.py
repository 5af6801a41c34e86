import os

# With a worker on each processor, the libraries' own threads would only spin and wait for them.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

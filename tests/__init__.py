import gc
import os

# With a worker on each processor, the libraries' own threads would only spin and wait for them.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# LightGBM's estimators ignore that variable, and ask joblib for the number of processors.
if "OMP_NUM_THREADS" in os.environ:
    os.environ.setdefault("LOKY_MAX_CPU_COUNT", os.environ["OMP_NUM_THREADS"])
# Importing and compiling make millions of small objects, so look for garbage less often.
gc.set_threshold(50_000)

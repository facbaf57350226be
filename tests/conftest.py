import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.pop("DISPLAY", None)

from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

"""Python imports this as each child of the tests starts, since this folder is in its PYTHONPATH."""

import gc

# While PyTorch and transformers are imported, full collections take a sixth of the time and find
# next to nothing. Afterwards the heap is so large that they are rare at any threshold.
gc.set_threshold(*gc.get_threshold()[:2], 100)

"""The memory plan, which says whether a run fits and sizes its chunks."""

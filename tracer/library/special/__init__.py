"""The functions of `scipy.special`, for real numbers. They are known by name, so SciPy is never imported."""

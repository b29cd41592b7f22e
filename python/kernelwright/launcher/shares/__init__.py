"""Compile one source's kernels on several cores, to the very PTX that one run of cicc gives.

1. `guards` edits the text, so that a run of cicc compiles only the kernels of one share.
2. `modules` reads each share's PTX, and `inlining` what cicc says about its calls.
3. `joining` makes one module of them, or refuses if the whole compile might give another.
4. `race` starts the whole compile, and turns to shares only if idle cores would end it sooner.
"""


class MustBeWhole(Exception):
    """Shares might not give what the whole compile gives. The text is the reason."""

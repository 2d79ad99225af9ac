"""Each module has `CASES`, on which mmaptool was tuned, and `HELD_OUT`, on which it was not.

Every contender's process imports its module, so a heavy library is imported inside the function that uses it.
"""

"""This package starts a command so that nothing it does lasts or leaves the machine, and lists what it touched.

It knows the operating system, and nothing of torch.
It has two shapes: `redirect`, with overlays, and `deny`, with Landlock.
"""

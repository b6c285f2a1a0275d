"""The layers that models are built from. Each is described as data, and none imports a tensor library.

`layer.py` says what a layer consists of, and how to add a kind of mixer.
"""

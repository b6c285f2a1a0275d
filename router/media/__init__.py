"""Turns the file of an image or a video into a model's media items, and keeps them for the nodes to fetch.

The router's own process works out sizes and tokens. Only its child processes open a file, with Pillow or PyAV.
"""

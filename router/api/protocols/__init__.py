"""The protocols in which clients ask for text, with a folder for each."""

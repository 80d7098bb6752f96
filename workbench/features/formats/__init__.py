"""The files of other libraries' dictionaries, read without those libraries and without pickle."""

"""Checkpoints in object stores and on web servers, read by range.

addresses   a URL's name, which is safe to show, apart from its credentials
stores      one request to one kind of server, through fsspec
files       a remote object as a source file: retries, versions, reading ahead

Every answer carries the object's version, and none is used unless that is the version opened.
"""

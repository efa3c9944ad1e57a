"""Checkpoints in object stores and on web servers: read by range, and written to buckets.

addresses    a URL's name, which is safe to show, apart from its credentials
failures     what went wrong with a request, in words that quote no credentials
waits        waits for requests, which can be cancelled
store        what every kind of server gives
web          one request to a web server or the Hub
buckets      one request to S3 or Google's store
logins       the endpoint and credentials of a bucket
files        a remote object as a source file: retries, versions, reading ahead
upload       one file on its way into a bucket, in parts
commit       the hidden folder of a save, and the steps that publish it
destination  a folder in a bucket as the place of a save

Every answer carries the object's version, and none is used unless that is the version opened.
"""

"""Runs PyMongo's own tests against MONGODB_URI, and compares with those that pass on mongos."""

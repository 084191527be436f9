"""Times many kinds of work through PyMongo, on shardgate, on mongos and on one plain set."""

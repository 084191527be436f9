def test_shards_splits_moves_and_queries(mongosh):
    assert "all checks passed" in mongosh("--file", "sharding.js")

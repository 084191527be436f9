def test_aggregates_explains_and_inspects(mongosh):
    assert "all checks passed" in mongosh("--file", "queries.js")


def test_the_prompt_opens_on_a_router(mongosh):
    printed = mongosh(typed="show dbs\n")
    assert "[direct: mongos]" in printed or "[mongos]" in printed
    assert "config" in printed
    assert "Error" not in printed

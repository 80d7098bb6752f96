import workbench as wb


def test_functions_that_differ_in_any_constant_have_different_fingerprints():
    functions = [
        lambda x, ctx: x[:, -1, 5],
        lambda x, ctx: x[:, -1, 7],
        lambda x, ctx: x[:, 1:5],
        lambda x, ctx: x[:, 1:6],
        lambda x, ctx: x * (ctx.layer in {1, 2}),
        lambda x, ctx: x * (ctx.layer in {1, 3}),
        lambda x, ctx: sum(row * 2 for row in x),
        lambda x, ctx: sum(row * 3 for row in x),
    ]
    assert len({wb.Hook("post_mlp", function).fingerprint() for function in functions}) == len(functions)

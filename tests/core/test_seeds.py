from ratoon.core.seeds import fingerprint


def test_a_fingerprint_ignores_order_and_addresses_but_not_content():
    first = {(0, 1): {"a", "b"}, "thing": object(), 2: [1, 2]}
    second = {2: [1, 2], "thing": object(), (0, 1): {"b", "a"}}

    assert fingerprint(first) == fingerprint(second) != fingerprint(second | {2: [2, 1]})

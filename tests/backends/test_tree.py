"""What holds for the prefix tree of any sequences."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ratoon.backends.torch.tree import PrefixTree

# Three tokens make shared prefixes, twins and nested sequences common.
SEQUENCES = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12
)


def walk(packs):
    for pack in packs:
        yield pack
        yield from walk(pack.branches)


@given(SEQUENCES)
def test_there_is_one_node_for_each_distinct_prefix(sequences):
    prefixes = {sequence[: n + 1] for sequence in sequences for n in range(len(sequence))}

    assert len(PrefixTree(sequences)) == len(prefixes)


@given(SEQUENCES)
def test_each_path_spells_its_sequence_at_its_positions(sequences):
    tree = PrefixTree(sequences)

    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path]) == sequence
        assert list(tree.positions[path]) == list(range(len(sequence)))


@given(SEQUENCES)
def test_a_nodes_ancestors_are_the_tokens_before_it_and_no_others(sequences):
    tree = PrefixTree(sequences)

    for path in tree.paths:
        for depth, node in enumerate(path):
            assert list(tree.ancestors(node)) == list(path[:depth])


@given(SEQUENCES, st.integers(1, 20))
def test_packs_cover_each_node_once_and_keep_to_the_budget(sequences, budget):
    tree = PrefixTree(sequences)
    packs = list(walk(tree.packs(budget)))

    assert [node for p in packs for node in range(p.start, p.stop)] == list(range(len(tree)))
    assert max(pack.stop - pack.start for pack in packs) <= budget


@given(SEQUENCES, st.integers(1, 20))
def test_a_pack_needs_nothing_but_itself_and_the_trunks_above_it(sequences, budget):
    tree = PrefixTree(sequences)

    def check(packs, trunks):
        for pack in packs:
            nodes = range(pack.start, pack.stop)
            for node in nodes:
                assert [above for above in tree.ancestors(node) if above < pack.start] == trunks
            check(pack.branches, [*trunks, *nodes])

    check(tree.packs(budget), [])


@given(SEQUENCES, st.data())
def test_a_lineage_is_the_nodes_and_their_ancestors(sequences, data):
    tree = PrefixTree(sequences)
    nodes = data.draw(st.sets(st.integers(0, len(tree) - 1), min_size=1))

    lineage = tree.lineage(np.array(sorted(nodes)))

    assert list(lineage) == sorted(nodes.union(*map(tree.ancestors, nodes)))


@given(SEQUENCES, st.integers(1, 20), st.data())
def test_passes_cover_some_nodes_in_order_and_in_one_if_they_fit(sequences, budget, data):
    tree = PrefixTree(sequences)
    nodes = sorted(data.draw(st.sets(st.integers(0, len(tree) - 1), min_size=1)))

    passes = list(tree.passes(np.array(nodes), budget))

    assert [node for part in passes for node in part] == nodes
    assert len(passes) == 1 or len(nodes) > budget

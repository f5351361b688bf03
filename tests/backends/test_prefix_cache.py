import torch
from hypothesis import given
from hypothesis import strategies as st

from ratoon.backends.torch.live import PrefixCache
from ratoon.backends.torch.tree import PrefixTree

SEQUENCES = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1, max_size=3
)


@given(st.lists(st.tuples(st.integers(0, 1), SEQUENCES, st.booleans()), min_size=8, max_size=40))
def test_a_slot_holds_its_own_prefix_through_evictions_and_failures(passes):
    cache = PrefixCache(12)
    roots, names = [cache.new_root(), cache.new_root()], {}
    for version, sequences, fails in passes:
        tree = PrefixTree(sequences)
        marks = torch.empty(len(tree))
        for sequence, path in zip(sequences, tree.paths, strict=True):
            for depth, node in enumerate(path):
                marks[node] = names.setdefault((version, sequence[: depth + 1]), len(names))
        found = {slot for sequence in sequences for slot in cache.find(roots[version], sequence)}
        try:
            with cache.place(roots[version], tree) as (slots, new):
                assert len(new) == len(tree) - len(found)
                if fails:
                    raise MemoryError
                kv = marks[new].view(1, 1, -1, 1).expand(2, -1, -1, -1)
                held = cache.write(torch.from_numpy(slots[new]), 0, kv)
        except MemoryError:
            continue
        assert held[0, 0, slots, 0].tolist() == marks.tolist()

from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from ratoon.backends.torch import prefix_cache
from ratoon.backends.torch.prefix_cache import PrefixCache, Trail

GROWTH = st.dictionaries(
    st.integers(0, 3), st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1
)


@patch.object(prefix_cache, "SPARE_SLOTS", 5)
@given(st.lists(st.tuples(st.integers(0, 1), GROWTH, st.booleans()), min_size=8, max_size=40))
def test_a_slot_holds_its_own_prefix_through_evictions_and_failures(passes):
    cache, names, trails = PrefixCache(12), {}, {}
    roots = [cache.new_root(), cache.new_root()]
    for version, growth, fails in passes:
        root, batch = roots[version], []
        for number, tokens in growth.items():
            if (root, number) not in trails or len(trails[root, number].tokens) > 5:
                trails[root, number] = Trail(root, [])
            batch.append(trails[root, number])
            batch[-1].tokens += tokens
        batch = batch[: cache.hold(batch)]
        try:
            with cache.place({trail: len(trail.tokens) for trail in batch}) as new:
                if fails:
                    raise MemoryError
        except MemoryError:
            continue
        marks = {
            slot: names.setdefault((root, *trail.tokens[:end]), len(names))
            for trail in batch
            for end, slot in enumerate(trail.slots, 1)
        }
        written = torch.tensor([new, [marks[slot] for slot in new]], dtype=torch.long)
        held = cache.write(written[0], 0, written[1])
        for trail in batch:
            prefixes = [(root, *trail.tokens[: end + 1]) for end in range(len(trail.tokens))]
            assert held[list(trail.slots)].tolist() == [names[prefix] for prefix in prefixes]
        assert len(marks) == len(set(marks.values()))

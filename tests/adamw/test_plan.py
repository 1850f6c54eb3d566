"""Plans for sizes that no CPU test can run."""

import hypothesis
import numpy as np
from hypothesis import strategies as st

from pallas_ops._adamw import plan
from pallas_ops._core.card import H100

sizes_of_leaves = st.lists(st.integers(1, 9000) | st.integers(1, 2**34), min_size=1, max_size=plan.MAX_LEAVES)


@hypothesis.settings(max_examples=50)
@hypothesis.given(sizes=sizes_of_leaves, dtype=st.sampled_from(["float32", "float16"]), norm=st.booleans())
def test_the_table_is_small_and_covers_every_leaf(sizes, dtype, norm):
    tiling = plan.plan_norm(H100, sizes, 1, dtype) if norm else plan.plan_update(sizes, 1, [dtype])
    table = plan.table(tiling, sizes, range(len(sizes))).astype(np.int64)
    assert len(table) << tiling.row_shift == tiling.blocks and len(table) <= plan.MAX_ROWS + len(sizes)
    for slot, size in enumerate(sizes):
        rows = np.flatnonzero(table[:, 3] == slot)
        ((first_block, whole, packed, _),) = np.unique(table[rows], axis=0)
        assert first_block == rows[0] << tiling.row_shift and (np.diff(rows) == 1).all()
        assert divmod(packed, 1 << plan.SLOT_BITS) == (size - whole * tiling.chunk, slot)
        assert 0 <= (len(rows) << tiling.row_shift) * tiling.chunk - size < tiling.chunk << tiling.row_shift


@hypothesis.given(count=st.integers(1, 5000), kinds=st.integers(1, 3))
def test_launches_hold_each_leaf_once_and_fit_the_argument_limit(count, kinds):
    launches = plan.launches([i % kinds for i in range(count)], [i * 7 % 11 for i in range(count)])
    assert sorted(i for members in launches for i in members) == list(range(count))
    for members in launches:
        assert len({i % kinds for i in members}) == 1 and 8 * (4 + 5 * len(members)) <= 32764

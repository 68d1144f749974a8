"""What must hold between the ranks of one job. With three or more GPUs these run over NCCL."""

from pathlib import Path

import pytest
import torch

from chestlab.datamodules.phantoms import write_ct_phantoms
from tests.lightning_modules.training import changed
from tests.support.running import free_port, succeed_in_process, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.device]
several = pytest.mark.parametrize("size", [2, 3])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    data = write_ct_phantoms(out / "data", patients=34, slices=3, size=32)
    accelerator = "cuda" if torch.cuda.device_count() >= 3 else "cpu"
    for size in (1, 2, 3):
        launcher = torchrun(
            f"--nproc-per-node={size}", f"--master-port={free_port()}", "-m", "tests.support.rank_probe"
        )
        succeed_in_process([data, out, accelerator], launcher=launcher, cwd=Path(__file__).parents[2])
    return {size: [torch.load(out / f"{size}-{rank}.pt") for rank in range(size)] for size in (1, 2, 3)}


@several
@pytest.mark.parametrize("count", [203, 2])
def test_one_model_scores_each_sample_once_and_in_order_on_any_number_of_ranks(seen, size, count):
    alone = seen[1][0]
    assert len(alone[f"logits of {count}"]) == count
    for rank in seen[size]:
        torch.testing.assert_close(rank[f"logits of {count}"], alone[f"logits of {count}"])
        assert rank[f"scores of {count}"] == pytest.approx(alone[f"scores of {count}"], abs=1e-4)


@several
def test_the_queue_is_one_fifo_on_every_rank(seen, size):
    queue = seen[size][0]["queue"]
    assert queue["samples"].roll(-int(queue["pointer"])).tolist() == list(range(12 * size))[-10:]
    assert all(changed(queue, rank["queue"]) == [] for rank in seen[size])


@several
def test_no_key_shares_its_statistics_with_its_querys_neighbours(seen, size):
    queries, keys = ([set(one) for rank in seen[size] for one in rank["subsets"][name]] for name in ("query", "key"))
    assert set.union(*queries) == set.union(*keys) == set(range(12 * size))
    assert max(len(first & second) for first in queries for second in keys) == 1


@several
@pytest.mark.parametrize("module", ["moco", "classifier"])
def test_weights_are_equal_across_ranks(seen, size, module):
    assert all(changed(seen[size][0][module], rank[module]) == [] for rank in seen[size])
    assert changed(seen[1][0][module], seen[size][0][module])


@several
def test_ranks_wait_for_the_leader_past_the_groups_timeout(seen, size):
    assert [rank["after a long wait"] for rank in seen[size]] == ["done"] * size


def test_two_ranks_wait_for_their_devices_only_at_logging_steps(seen):
    assert [[waits.keys() for waits in rank["waits"]] for rank in seen[2]] == [[{10, 13}] * 2] * 2


def test_mocos_step_compiles_as_one_graph_with_its_exchange_of_keys(seen):
    for rank in seen[2]:
        torch.testing.assert_close(rank["compiled queue"], rank["queue"], atol=1e-3, rtol=0)


def test_two_ranks_each_frame_half_of_the_lungs_and_both_have_all(seen):
    first, second = seen[2]
    assert first["framed by each rank"] == [102, 102]
    assert len(first["lungs"]) == 204
    assert torch.equal(first["lungs"], second["lungs"])

import pytest

from stepring.model._gpu_mapping import gpus_of

A, B, C, D = "GPU-aa11", "GPU-aa22", "GPU-cc33", "GPU-dd44"
GPUS = [
    {"platform": "nvidia", "gpu_index": str(index), "gpu_uuid": uuid, "gpu_model_name": "H100"}
    for index, uuid in enumerate((A, B, C, D))
]


def mapped(visible, local=None, gpus=GPUS, **more):
    about = {"visible_devices": visible, "local_rank": local, **more}
    return gpus_of({f"stepring.{k}": str(v) for k, v in about.items() if v is not None}, gpus)


@pytest.mark.parametrize(
    ("visible", "local", "expected"),
    [
        (None, 2, [C]),
        (None, None, []),
        (None, 4, []),
        ("2", 3, [C]),
        ("3, 1", None, [D, B]),
        ("3,1", 1, [B]),
        ("3,1", 2, []),
        ("", 0, []),
        ("NoDevFiles", 0, []),
        ("0,2,-1,1", None, [A, C]),
        ("1,9", None, [B]),
        ("1gpu,2", None, [B, C]),
        ("1,1", 0, []),
        ("0,GPU-cc", None, [A]),
        ("GPU-CC,GPU-aa2", 1, [B]),
        ("GPU-dd,GPU-aa,GPU-cc", None, [D]),
        ("GPU-dd,0", None, [D]),
        ("MIG-GPU-cc33/1/0,MIG-GPU-cc33/2/0", None, [C]),
        ("MIG-1234", 0, []),
        ("9" * 5000, 0, []),
    ],
    ids=lambda each: str(each)[:20],
)
def test_the_list_is_read_as_cuda_reads_it(visible, local, expected):
    assert mapped(visible, local) == expected


def test_the_frameworks_device_beats_the_local_rank():
    assert mapped(None, 0, device=2) == mapped("3,2", 0, device=1) == [C]
    assert mapped("3", 0, device=1) == mapped("0", 0, device="unknown") == []


def test_one_of_several_ranks_is_not_given_every_listed_gpu():
    assert (mapped("3,1", world_size=2), mapped("3", world_size=2)) == ([], [D])


def test_a_hosts_only_gpu_needs_no_more_telling():
    assert mapped(None, gpus=GPUS[:1]) == mapped("MIG-1234", gpus=GPUS[:1]) == [A]


def test_a_gpu_that_was_never_sampled_keeps_its_place():
    assert [mapped("0,1,2", local, GPUS[::2]) for local in range(3)] == [[A], [], [C]]


@pytest.mark.parametrize("visible", ["0,1,2,3", f"{A},{B},{C},{D}", None])
@pytest.mark.parametrize("sampled", [(0, 1, 2), (0, 2, 3), (0,), (1,)])
def test_a_rank_whose_gpu_gave_no_readings_is_not_given_its_peers(visible, sampled):
    gpus = [GPUS[index] for index in sampled]
    for local, uuid in enumerate((A, B, C, D)):
        assert mapped(visible, local, gpus) == ([uuid] if local in sampled else [])


def test_unlike_models_are_mapped_by_uuid_and_not_by_index():
    gpus = [GPUS[0] | {"gpu_model_name": "T4"}, GPUS[1]]
    assert (mapped("0", 0, gpus), mapped(B, 0, gpus)) == ([], [B])


def test_with_two_vendors_the_ranks_own_is_counted():
    gpus = [{"platform": "amd", "gpu_index": "0", "gpu_uuid": "amd-0"}, GPUS[0]]
    assert (mapped("0", 0, gpus, accelerator="nvidia"), mapped("0", 0, gpus)) == ([A], [])

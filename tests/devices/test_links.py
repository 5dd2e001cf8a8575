"""Against a directory laid out as /sys/class/infiniband is."""

import shutil
from pathlib import Path

import pytest

from stepring.devices._links import MAX_PORTS, open_links
from stepring.model._device_metrics import describe, is_link_error


def write(card, folder, **counters):
    directory = Path("cards", card, "ports", "1", folder)
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in counters.items():
        (directory / name).write_text(f"{value}\n")


def by_card(source):
    return {dict(device.labels)["device"]: values for device, values in source.read()}


def test_both_folders_are_read_and_words_become_bytes():
    write("mlx5_0", "counters", port_xmit_data=10, port_rcv_packets=3, symbol_error=2, other=1)
    write("mlx5_0", "hw_counters", out_of_sequence=5, lifespan=10)
    write("rdmap16s27", "hw_counters", tx_bytes=10, rdma_read_wr_err=1)
    found = by_card(open_links(pytest.fail, _root="cards"))
    assert found == {
        "mlx5_0": {
            "infiniband_port_xmit_data": 40,
            "infiniband_port_rcv_packets": 3,
            "infiniband_symbol_error": 2,
            "infiniband_out_of_sequence": 5,
        },
        "rdmap16s27": {"efa_tx_bytes": 10, "efa_rdma_read_wr_err": 1},
    }
    assert [is_link_error(name) for name in found["rdmap16s27"]] == [False, True]
    assert describe("infiniband_port_xmit_data")[::2] == ("bytes", "counter")


def test_a_counter_or_card_that_fails_is_a_gap():
    write(
        "mlx5_0", "counters", port_xmit_data="N/A (no PMA)", symbol_error=2**64 - 1, link_downed=1
    )
    write("efa_0", "hw_counters", rx_drops=1)
    source = open_links(pytest.fail, _root="cards")
    shutil.rmtree("cards/efa_0")
    assert by_card(source) == {"mlx5_0": {"infiniband_link_downed": 1}}


def test_a_host_without_cards_has_no_source():
    assert open_links(pytest.fail, _root="cards") is None


def test_ports_past_the_limit_are_left_out_with_a_word():
    for card in range(MAX_PORTS + 2):
        write(f"efa_{card}", "hw_counters", rx_drops=0)
    complaints = []
    assert len(open_links(complaints.append, _root="cards").read()) == MAX_PORTS
    assert len(complaints) == 1

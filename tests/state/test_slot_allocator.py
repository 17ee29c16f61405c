from stream.state.slot_allocator import SlotAllocator


def test_released_slots_are_reused_before_new_ones():
    allocator = SlotAllocator(3)
    assert allocator.allocate_slots(["a", "b", "c"]).tolist() == [0, 1, 2]
    assert allocator.release_devices(["b", "unknown"]).tolist() == [1]
    allocator.grow_to(5)
    assert allocator.allocate_slots(["d", "e"]).tolist() == [1, 3]
    assert allocator.device_names.tolist() == ["a", "d", "c", "e", None]
    assert allocator.find_slots(["e", "b"]).tolist() == [3, -1]
    assert (len(allocator), allocator.free_count) == (4, 1)


def test_move_to_end_changes_iteration_order_but_not_slots():
    allocator = SlotAllocator(2)
    allocator.allocate_slots(["a", "b"])
    allocator.move_to_end("a")
    assert (list(allocator), allocator["a"]) == (["b", "a"], 0)

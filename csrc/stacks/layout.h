// Where one CPython keeps what a walk of its frames needs. The bindings fill it in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace stepring::stacks {

using Address = uintptr_t;

// A PyThreadState. Its id tells it from a later one at the same address, and 0 matches any.
struct Thread {
  Address state = 0;
  uint64_t id = 0;
};

// All but the addresses are offsets in bytes, unless they say otherwise.
struct Layout {
  // These lie in the interpreter's own file, and so move together.
  Address code_type, text_type, bytes_type, main_thread;

  size_t type, size;  // of any object, and of a bytes object
  struct {
    size_t id, frame, data_top, data_limit;
    std::optional<size_t> in_c_frame;  // if `frame` points to a structure that has the frame
  } thread;
  struct {
    size_t code, previous, instruction, owner;
    Address code_tags;   // the bits of `code` that are no part of the address
    uint8_t generator;   // the owner of a generator's frame
    uint8_t first_shim;  // from this owner up, a frame only marks a call from C
    bool begins_with_shim;
  } frame;
  struct {
    size_t file, name, first_line, lines, first_traceable, instructions;
  } code;
  struct {
    size_t length, state, ascii_data, other_data;
    uint32_t compact, ascii, two_bytes, four_bytes;  // masks of `state`
  } text;
  size_t bytes_data;
};

}  // namespace stepring::stacks

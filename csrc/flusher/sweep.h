#pragma once

#include <cstdint>
#include <string>

namespace stepring::flusher {

// Drains this user's rings in `directory` that have neither writer nor flusher into their journals,
// and removes them, along with hubs that nobody uses. Leaves alone what has the key `except`.
// After `timeout_ns` it returns and carries on in a thread: another run's file system may hang.
void sweep(const std::string& directory, const std::string& except, int64_t timeout_ns);

}  // namespace stepring::flusher

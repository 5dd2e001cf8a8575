// A directory that goes when the test ends.
#pragma once

#include <cstdlib>
#include <filesystem>

#include "base/posix.h"

namespace stepring::tests {

class Scratch {
 public:
  Scratch() : Scratch(std::filesystem::temp_directory_path()) {}
  explicit Scratch(const std::filesystem::path& parent) : path_(parent / "test-stepring-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw_errno(path_);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace stepring::tests

// The hub of ring/format.h, and the names of the files in a shared-memory directory.
#pragma once

#include <optional>
#include <string>

#include "base/posix.h"
#include "ring/format.h"

namespace stepring::ring {

// The writers and the flusher of one run on one node share a place.
struct Place {
  std::string directory;
  std::string key;

  std::string hub_path() const { return directory + "/stepring-" + key + ".hub"; }
  std::string ring_path(const std::string& stream) const {
    return directory + "/stepring-" + key + "-" + stream + ".ring";
  }
};

struct FileName {
  std::string key;
  std::string stream;  // empty for a hub
};

// Nothing if the file is not one of ours.
std::optional<FileName> parse_file_name(std::string_view name);

class Hub {
 public:
  // As a writer. Makes the hub if there is none.
  static Hub join(const Place& place);
  // As the flusher, with what claim() returned.
  static Hub serve(const Place& place, File claim);
  // The right to be the flusher; false if someone has it. It can be handed to another process.
  static File claim(const Place& place);
  static void remove_if_unused(const Place& place);

  HubHeader& header() const { return *reinterpret_cast<HubHeader*>(mapping_.bytes().data()); }
  void ring_bell() const;

  // These two are for the flusher. retire() removes the hub, unless it has members or has had one
  // since `joins` was read.
  bool has_members() const { return file_.locked_by_another(kMemberLock); }
  bool retire(uint32_t joins);

  // Gives up this process's locks. The bell stays usable.
  void leave() { file_ = {}; }

 private:
  Hub(std::string path, File file);

  std::string path_;
  File file_;
  Mapping mapping_;
};

}  // namespace stepring::ring

// Adds the segments that are about to be removed to their stream's totals.
#pragma once

#include "journal/writer.h"

namespace stepring::spans {

// Segments that are removed although it has thrown count as trimmed.
journal::Writer::BeforeTrim folder(std::string run_path, std::string stream);

}  // namespace stepring::spans

// Adds the segments that are about to be removed to their stream's totals.
#pragma once

#include "journal/writer.h"

namespace stepring::spans {

// It never throws. If it fails, readers count those segments' events as trimmed.
journal::Writer::BeforeTrim folder(std::string run_path, std::string stream);

}  // namespace stepring::spans

#include "ring/clock.h"

#include <fcntl.h>
#include <unistd.h>

#include <string_view>

namespace stepring::ring {

bool cycle_counter_is_trusted() {
  static const bool trusted = [] {
    const File file =
        File::open("/sys/devices/system/clocksource/clocksource0/current_clocksource", O_RDONLY);
    char text[32];
    const ssize_t size = file ? read(file.descriptor(), text, sizeof text) : 0;
    const std::string_view source(text, size > 0 ? static_cast<size_t>(size) : 0);
    return source == "tsc\n" || source == "arch_sys_counter\n";
  }();
  return trusted;
}

}  // namespace stepring::ring

// Runs a target on its seeds and then on ROUNDS mutations of them, the same ones every time. It
// needs no clang, and has no coverage to guide it.
#include <random>

#include "fuzz/target.h"

namespace {

void mutate(std::string& input, std::string_view donor, std::mt19937& random) {
  constexpr unsigned char kEdges[] = {0, 1, 0x10, 0x7f, 0x80, 0xff};
  if (input.empty()) input = donor;
  const size_t at = random() % input.size();
  const size_t size = 1 + random() % 16;
  switch (random() % 6) {
    case 0:
      input[at] = static_cast<char>(input[at] ^ 1 << random() % 8);
      break;
    case 1:
      input[at] = static_cast<char>(random());
      break;
    case 2:
      input[at] = static_cast<char>(kEdges[random() % std::size(kEdges)]);
      break;
    case 3:
      input.erase(at, size);
      break;
    case 4:
      input.insert(at, size, '\xff');
      break;
    default:
      input.insert(at, donor.substr(random() % donor.size(), 4 * size));
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int rounds = argc == 2 ? std::atoi(argv[1]) : 0;
  if (rounds <= 0) {
    std::fprintf(stderr, "usage: %s ROUNDS\n", argv[0]);
    return 2;
  }
  const std::vector<std::string> seeds = stepring::fuzz::seeds();
  for (const std::string& seed : seeds) stepring::fuzz::run(seed);
  std::mt19937 random;
  for (int round = 0; round < rounds; ++round) {
    std::string input = seeds[random() % seeds.size()];
    for (auto left = 1 + random() % 6; left > 0; --left) {
      mutate(input, seeds[random() % seeds.size()], random);
    }
    stepring::fuzz::run(input);
  }
}

// Checks seeded corruptions of one of AITER's files. Built with sanitizers, which are the oracle.
// Usage: mutate_code_object FILE ROUNDS
#include <elf.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <random>
#include <vector>

#include "asm_loader/file_check.h"

int main(int, char** arguments) {
  std::ifstream stream(arguments[1], std::ios::binary);
  const std::vector<char> original(std::istreambuf_iterator<char>(stream), {});
  sdpa_rocm::AsmKernel kernel{{"gfx950"}};
  kernel.function = "fmha_fwd_hd128_bf16_group";

  // Most of the file is machine code, which the reader never looks at.
  Elf64_Ehdr header;
  std::memcpy(&header, original.data(), sizeof(header));
  std::vector<std::pair<size_t, size_t>> places{
      {0, sizeof(header)},
      {header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr)},
      {header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)}};
  for (int i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr section;
    std::memcpy(&section, &original[header.e_shoff + i * sizeof(section)], sizeof(section));
    if (section.sh_type == SHT_NOTE) places.emplace_back(section.sh_offset, 64);
    if (section.sh_type == SHT_NOTE || section.sh_type == SHT_DYNSYM ||
        section.sh_type == SHT_STRTAB) {
      places.emplace_back(section.sh_offset, section.sh_size);
    }
  }

  std::mt19937_64 random(0);
  std::map<std::string, int> outcomes;
  for (int round = std::stoi(arguments[2]); round > 0; --round) {
    std::vector<char> image = original;
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      const auto [begin, size] = places[random() % places.size()];
      const size_t at = begin + random() % size;
      const uint64_t fills[] = {random(), 0, 0xff, 0x91, 0xdd};  // The last two open lists.
      std::memset(&image[at], fills[random() % 5],
                  std::min<size_t>(1 << random() % 6, begin + size - at));
    }
    // A buffer of the exact size, so that reading one byte too many is seen.
    const std::vector<char> exact(image.begin(),
                                  image.end() - (random() % 8 ? 0 : random() % image.size()));
    ++outcomes[sdpa_rocm::asm_file_defect(kernel, {exact.data(), exact.size()})
                   .value_or("accepted")];
  }
  for (const auto& [outcome, count] : outcomes) std::cout << outcome << "\n";
}

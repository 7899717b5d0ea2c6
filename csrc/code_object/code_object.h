// Reads an AMD GPU code object: its target, and each kernel's descriptor and metadata.
#pragma once

#include <elf.h>

#include <algorithm>
#include <string>
#include <vector>

#include "metadata.h"

namespace sdpa_rocm::code_object {

// The 64 bytes at the symbol `<kernel>.kd`, from which the hardware sets up a wave.
struct Descriptor {
  uint32_t lds_bytes;
  uint32_t scratch_bytes;  // per lane
  uint32_t unreliable_argument_bytes;
  uint32_t reserved0;
  int64_t entry_offset;
  uint32_t reserved1[5];
  uint32_t resources3;
  uint32_t resources1;
  uint32_t resources2;
  uint16_t properties;
  uint16_t preload;
  uint32_t reserved2;
};
static_assert(sizeof(Descriptor) == 64);

struct Argument {
  std::string kind;  // "by_value", "global_buffer", "hidden_block_count_x"
  uint64_t offset;
  uint64_t bytes;
};

struct Kernel {
  std::string symbol;
  Descriptor descriptor;
  uint64_t entry;  // an address
  std::vector<Argument> arguments;
  uint64_t argument_bytes;
  uint64_t most_threads;
  uint64_t scalar_registers;
  uint64_t vector_registers;  // accumulators included
  uint64_t accumulator_registers;
  uint64_t scalar_spills;
  uint64_t vector_spills;
};

// HIP's loader is given no size, and finds the end of the file as this does.
inline std::string_view image_at(const void* start) {
  const auto* bytes = static_cast<const char*>(start);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) throw std::runtime_error("it is no ELF file");
  const auto header = read<Elf64_Ehdr>({bytes, sizeof(Elf64_Ehdr)}, 0);
  return {bytes, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)};
}

// Refers to `image`, and throws std::runtime_error on whatever is wrong with it.
class CodeObject {
 public:
  explicit CodeObject(std::string_view image) : image_(image) {
    if (!image.starts_with(ELFMAG)) throw std::runtime_error("it is no ELF file");
    header_ = read<Elf64_Ehdr>(image, 0);
    if (header_.e_machine != EM_AMDGPU) throw std::runtime_error("it is not for an AMD GPU");
    if (header_.e_ident[EI_CLASS] != ELFCLASS64 || header_.e_shentsize != sizeof(Elf64_Shdr) ||
        header_.e_phentsize != sizeof(Elf64_Phdr) || header_.e_type != ET_DYN) {
      throw std::runtime_error("it is no linked 64-bit code object");
    }
    for (int i = 0; i < header_.e_shnum; ++i) {
      sections_.push_back(read<Elf64_Shdr>(image, header_.e_shoff + i * sizeof(Elf64_Shdr)));
      if (sections_.back().sh_type != SHT_NOBITS) contents(sections_.back());
    }
    // The runtime is given no size, so all that it will read must be known to lie in the file.
    for (int i = 0; i < header_.e_phnum; ++i) {
      const auto segment = read<Elf64_Phdr>(image, header_.e_phoff + i * sizeof(Elf64_Phdr));
      slice(image, segment.p_offset, segment.p_filesz);
    }
  }

  std::string architecture() const {
    switch (const uint32_t machine = header_.e_flags & 0xff) {
      case 0x4c:
        return "gfx942";
      case 0x4f:
        return "gfx950";
      case 0x49:
        return "gfx1250";
      default:
        return "AMD GPU number " + std::to_string(machine);
    }
  }

  Kernel kernel(const std::string& symbol) const {
    const Node notes = metadata();
    for (const Node& entry : notes.at("amdhsa.kernels").items) {
      if (entry.at(".symbol").text == symbol + ".kd") return describe(symbol, entry);
    }
    throw std::runtime_error("the code object has no kernel " + symbol);
  }

 private:
  static constexpr uint32_t kMetadataNote = 32;

  const Elf64_Shdr& section(uint64_t index) const {
    if (index >= sections_.size()) throw std::runtime_error("the code object is damaged");
    return sections_[index];
  }

  std::string_view contents(const Elf64_Shdr& section) const {
    return slice(image_, section.sh_offset, section.sh_size);
  }

  Node metadata() const {
    const auto padded = [](uint64_t size) { return (size + 3) / 4 * 4; };
    for (const Elf64_Shdr& notes : sections_) {
      for (uint64_t at = 0; notes.sh_type == SHT_NOTE && at < notes.sh_size;) {
        const auto note = read<Elf64_Nhdr>(contents(notes), at);
        at += sizeof(note) + padded(note.n_namesz);
        if (note.n_type == kMetadataNote) {
          return MetadataReader(slice(contents(notes), at, note.n_descsz)).next();
        }
        at += padded(note.n_descsz);
      }
    }
    throw std::runtime_error("the code object has no metadata");
  }

  Elf64_Sym find_symbol(const std::string& name) const {
    for (const Elf64_Shdr& table : sections_) {
      if (table.sh_type != SHT_DYNSYM) continue;
      const std::string_view names = contents(section(table.sh_link));
      for (uint64_t at = 0; at < table.sh_size; at += sizeof(Elf64_Sym)) {
        const auto symbol = read<Elf64_Sym>(contents(table), at);
        const std::string_view rest = slice(names, symbol.st_name, names.size() - symbol.st_name);
        if (rest.substr(0, rest.find('\0')) == name) return symbol;
      }
    }
    throw std::runtime_error("the code object has no symbol " + name);
  }

  Kernel describe(const std::string& symbol, const Node& entry) const {
    const Elf64_Sym place = find_symbol(symbol + ".kd");
    const Elf64_Shdr& holder = section(place.st_shndx);
    const auto descriptor = read<Descriptor>(contents(holder), place.st_value - holder.sh_addr);
    std::vector<Argument> arguments;
    if (const Node* list = entry.find(".args")) {
      for (const Node& argument : list->items) {
        arguments.push_back({std::string(argument.at(".value_kind").text),
                             argument.at(".offset").number, argument.at(".size").number});
      }
    }
    const auto count = [&](std::string_view key) {
      const Node* value = entry.find(key);
      return value ? value->number : 0;
    };
    return {
        .symbol = symbol,
        .descriptor = descriptor,
        .entry = place.st_value + descriptor.entry_offset,
        .arguments = std::move(arguments),
        .argument_bytes = entry.at(".kernarg_segment_size").number,
        .most_threads = entry.at(".max_flat_workgroup_size").number,
        .scalar_registers = entry.at(".sgpr_count").number,
        .vector_registers = entry.at(".vgpr_count").number,
        .accumulator_registers = count(".agpr_count"),
        .scalar_spills = count(".sgpr_spill_count"),
        .vector_spills = count(".vgpr_spill_count"),
    };
  }

  std::string_view image_;
  Elf64_Ehdr header_;
  std::vector<Elf64_Shdr> sections_;
};

}  // namespace sdpa_rocm::code_object

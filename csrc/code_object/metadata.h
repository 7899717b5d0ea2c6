// The metadata note of a code object, which is MessagePack.
#pragma once

#include <string>
#include <vector>

#include "bytes.h"

namespace sdpa_rocm::code_object {

struct Node {
  uint64_t number = 0;
  std::string_view text;
  std::vector<Node> items;  // of a map: key, value, key, value

  const Node* find(std::string_view key) const {
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i].text == key) return &items[i + 1];
    }
    return nullptr;
  }

  const Node& at(std::string_view key) const {
    if (const Node* value = find(key)) return *value;
    throw std::runtime_error("the code object's metadata has no " + std::string(key));
  }
};

class MetadataReader {
 public:
  explicit MetadataReader(std::string_view bytes) : bytes_(bytes) {}

  Node next(int depth = 0) {
    if (depth > kDeepest) throw std::runtime_error("the code object's metadata is damaged");
    const uint64_t tag = big_endian(1);
    if (tag < 0x80) return {.number = tag};
    if (tag < 0x90) return list(2 * (tag - 0x80), depth);
    if (tag < 0xa0) return list(tag - 0x90, depth);
    if (tag < 0xc0) return {.text = take(tag - 0xa0)};
    if (tag == 0xc2 || tag == 0xc3) return {.number = tag - 0xc2};
    if (tag >= 0xcc && tag <= 0xcf) return {.number = big_endian(1 << (tag - 0xcc))};
    if (tag >= 0xd9 && tag <= 0xdb) return {.text = take(big_endian(1 << (tag - 0xd9)))};
    if (tag == 0xdc || tag == 0xdd) return list(big_endian(2 << (tag - 0xdc)), depth);
    if (tag == 0xde || tag == 0xdf) return list(2 * big_endian(2 << (tag - 0xde)), depth);
    throw std::runtime_error("the code object's metadata holds a value of an unknown type");
  }

 private:
  static constexpr int kDeepest = 16;

  std::string_view take(uint64_t size) {
    const std::string_view taken = slice(bytes_, 0, size);
    bytes_.remove_prefix(size);
    return taken;
  }

  uint64_t big_endian(int size) {
    uint64_t value = 0;
    for (const unsigned char byte : take(size)) value = value << 8 | byte;
    return value;
  }

  Node list(uint64_t count, int depth) {
    Node node;
    while (count--) node.items.push_back(next(depth + 1));
    return node;
  }

  std::string_view bytes_;
};

}  // namespace sdpa_rocm::code_object

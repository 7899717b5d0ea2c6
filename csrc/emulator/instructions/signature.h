// An arithmetic instruction is written as a lambda. Its types say how operands are fetched.
#pragma once

#include <type_traits>

#include "../floats.h"
#include "../wave.h"
#include "table.h"

namespace sdpa_rocm::emulator {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

// Parameters that no printed operand stands for. They come last.
struct Implicit {};
struct Scc : Implicit {
  bool is_set;
};
struct Vcc : Implicit {
  bool is_set;
};
struct Clamp : Implicit {
  bool is_set;
};
struct TruthTable : Implicit {
  u32 bits;
};
template <typename T>
struct Old : Implicit {  // what the destination held
  T value;
};

// A result with a second one: SCC, or a bit of a lane mask.
template <typename T>
struct Flagged {
  T value;
  bool flag;
};

template <typename T>
inline constexpr bool kIsFlagged = false;
template <typename T>
inline constexpr bool kIsFlagged<Flagged<T>> = true;

template <typename T>
inline constexpr Format kFormat = std::is_same_v<T, BFloat16> ? Format::BFloat
                                  : std::is_same_v<T, Half>   ? Format::Half
                                                              : Format::Word;

template <typename T>
T from_word(u32 word) {
  if constexpr (sizeof(T) == 2) {
    return std::bit_cast<T>(static_cast<u16>(word));
  } else {
    return std::bit_cast<T>(word);
  }
}

template <typename T>
u32 to_word(T value) {
  return std::bit_cast<std::conditional_t<sizeof(T) == 2, u16, u32>>(value);
}

inline Flagged<u32> with_carry(u64 wide) { return {static_cast<u32>(wide), wide >> 32 != 0}; }

// How many leading bits equal the first, or -1 if all do.
inline i32 sign_bits(i32 value) {
  const u32 others = value ^ value >> 31;
  return others ? std::countl_zero(others) : -1;
}

inline u32 reversed_bits(u32 value) {
  u32 result = 0;
  for (int bit = 0; bit < 32; ++bit) result |= field(value, bit, 1) << (31 - bit);
  return result;
}

template <typename... Parameters>
std::string roles_of(int destinations) {
  const int sources = (0 + ... + !std::is_base_of_v<Implicit, Parameters>);
  return std::string(destinations, 'd') + std::string("012", sources);
}

}  // namespace sdpa_rocm::emulator

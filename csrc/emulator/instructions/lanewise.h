// Turns a function of one lane's values into a vector instruction.
#pragma once

#include <utility>

#include "signature.h"

namespace sdpa_rocm::emulator {

// The first source under DPP. Takes the lanes that are not to be written out of `enabled`.
Lanes read_through_dpp(Wave& wave, const Operand& operand, const Dpp& dpp, Format format,
                       uint64_t& enabled);

inline void flush_if_asked(const Wave& wave, Lanes& words) {
  if (!wave.flushes_denormals) return;
  for (int lane = 0; lane < wave.lanes; ++lane) words[lane] = flushed(words[lane]);
}

// One parameter, in every lane.
template <typename T>
class Source {
 public:
  Source(Wave& wave, const Instruction& instruction, size_t index, bool is_first, u64& enabled)
      : words_(is_first && instruction.modifiers.dpp
                   ? read_through_dpp(wave, instruction[index], *instruction.modifiers.dpp,
                                      kFormat<T>, enabled)
                   : wave.read(instruction[index], kFormat<T>)) {
    if (std::is_same_v<T, float>) flush_if_asked(wave, words_);
  }
  T operator[](int lane) const { return from_word<T>(words_[lane]); }

 private:
  Lanes words_;
};

template <typename T>
  requires(std::is_integral_v<T> && sizeof(T) == 8)
class Source<T> {
 public:
  Source(Wave& wave, const Instruction& instruction, size_t index, bool is_first, u64&)
      : values_(wave.read64(instruction[index], std::is_signed_v<T>)) {
    if (is_first && instruction.modifiers.dpp) fail("64-bit DPP is not emulated");
  }
  T operator[](int lane) const { return values_[lane]; }

 private:
  PerLane<u64> values_;
};

template <>
struct Source<bool> {
  Source(Wave& wave, const Instruction& instruction, size_t index, bool, u64&)
      : mask(wave.mask(instruction[index])) {}
  bool operator[](int lane) const { return mask >> lane & 1; }
  u64 mask;
};

template <>
struct Source<Vcc> {
  Source(Wave& wave, const Instruction&, size_t, bool, u64&) : mask(wave.vcc()) {}
  Vcc operator[](int lane) const { return {{}, (mask >> lane & 1) != 0}; }
  u64 mask;
};

template <>
struct Source<TruthTable> {
  Source(Wave&, const Instruction& instruction, size_t, bool, u64&)
      : table{{}, instruction.modifiers.truth_table} {}
  TruthTable operator[](int) const { return table; }
  TruthTable table;
};

template <>
struct Source<Clamp> {
  Source(Wave&, const Instruction& instruction, size_t, bool, u64&)
      : clamp{{}, instruction.modifiers.clamp} {}
  Clamp operator[](int) const { return clamp; }
  Clamp clamp;
};

template <typename T>
struct Source<Old<T>> {
  Source(Wave& wave, const Instruction& instruction, size_t, bool, u64& enabled)
      : values(wave, instruction, 0, false, enabled) {}
  Old<T> operator[](int lane) const { return {{}, values[lane]}; }
  Source<T> values;
};

// The result, in every lane.
template <typename T>
struct Sink {
  void set(int lane, T value) { words[lane] = to_word(value); }
  void commit(Wave& wave, const Operand* destinations, u64 enabled) {
    if (std::is_same_v<T, float>) flush_if_asked(wave, words);
    wave.write(destinations[0], words, enabled);
  }
  Lanes words;
};

template <typename T>
  requires(std::is_integral_v<T> && sizeof(T) == 8)
struct Sink<T> {
  void set(int lane, T value) { values[lane] = value; }
  void commit(Wave& wave, const Operand* destinations, u64 enabled) {
    wave.write64(destinations[0], values, enabled);
  }
  PerLane<u64> values;
};

template <>
struct Sink<bool> {
  void set(int lane, bool value) { mask |= u64{value} << lane; }
  void commit(Wave& wave, const Operand* destinations, u64 enabled) {
    wave.set_scalar(destinations[0], mask & enabled);
  }
  u64 mask = 0;
};

template <typename T>
struct Sink<Flagged<T>> {
  void set(int lane, Flagged<T> result) {
    values.set(lane, result.value);
    flags.set(lane, result.flag);
  }
  void commit(Wave& wave, const Operand* destinations, u64 enabled) {
    values.commit(wave, destinations, enabled);
    flags.commit(wave, destinations + 1, enabled);
  }
  Sink<T> values;
  Sink<bool> flags;
};

// A result that turns off the lanes where it is false, and has no printed operand.
struct StaysActive {
  bool value;
};

template <>
struct Sink<StaysActive> {
  void set(int lane, StaysActive result) { flags.set(lane, result.value); }
  void commit(Wave& wave, const Operand*, u64 enabled) { wave.set_exec(flags.mask & enabled); }
  Sink<bool> flags;
};

template <typename Result>
inline constexpr int kDestinations =
    std::is_same_v<Result, StaysActive> ? 0 : 1 + kIsFlagged<Result>;

template <typename Function, typename Result, typename... Parameters>
void run_lanewise(Wave& wave, const Instruction& instruction) {
  u64 enabled = wave.exec();
  Sink<Result> results;
  const auto compute = [&](const Source<Parameters>&... sources) {
    for (int lane = 0, lanes = wave.lanes; lane < lanes; ++lane) {
      results.set(lane, Function{}(sources[lane]...));
    }
  };
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    compute(Source<Parameters>(wave, instruction, kDestinations<Result> + kIndex, kIndex == 0,
                               enabled)...);
  }(std::index_sequence_for<Parameters...>());
  results.commit(wave, instruction.operands.data(), enabled);
}

template <typename Function, typename Result, typename... Parameters>
Opcode lanewise_opcode(Result (Function::*)(Parameters...) const) {
  constexpr bool kHasHalves = (sizeof(Result) == 2) || ((sizeof(Parameters) == 2) || ...);
  constexpr bool kHasTable = (std::is_same_v<Parameters, TruthTable> || ...);
  constexpr bool kHasClamp = (std::is_same_v<Parameters, Clamp> || ...);
  return {run_lanewise<Function, Result, Parameters...>,
          roles_of<Parameters...>(kDestinations<Result>),
          kDpp | kSdwa | kHasHalves * kHalves | kHasTable * kTruthTable | kHasClamp * kClamp};
}

template <typename Function>
Opcode lanewise(Function) {
  return lanewise_opcode(&Function::operator());
}

}  // namespace sdpa_rocm::emulator

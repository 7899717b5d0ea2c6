#include <charconv>
#include <map>

#include "decoder.h"

namespace sdpa_rocm::emulator {
namespace {

using Kind = Operand::Kind;

bool is_digit(std::string_view text, size_t index) {
  return index < text.size() && text[index] >= '0' && text[index] <= '9';
}

bool unwrap(std::string_view& text, std::string_view before, std::string_view after) {
  if (!text.starts_with(before) || !text.ends_with(after)) return false;
  text = text.substr(before.size(), text.size() - before.size() - after.size());
  return true;
}

// "v7" or "v[4:7]", for the prefix "v".
bool parse_registers(std::string_view text, std::string_view prefix, Kind kind, int base,
                     Operand& operand) {
  if (!unwrap(text, prefix, "")) return false;
  if (!unwrap(text, "[", "]") && !is_digit(text, 0)) return false;
  const size_t colon = text.find(':');
  const int64_t first = parse_integer(text.substr(0, colon));
  operand.kind = kind;
  operand.first = base + first;
  operand.count = colon == text.npos ? 1 : parse_integer(text.substr(colon + 1)) - first + 1;
  return true;
}

}  // namespace

int64_t parse_integer(std::string_view text) {
  std::string_view digits = text;
  const bool is_negative = unwrap(digits, "-", "");
  const int base = unwrap(digits, "0x", "") ? 16 : 10;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end()) fail("the value ", text, " is not emulated");
  return is_negative ? -value : value;
}

std::optional<Operand> parse_operand(std::string_view text, int first_accumulator) {
  static const std::map<std::string_view, std::pair<int, int>> kNamed{
      {"vcc", {kVcc, 2}},   {"vcc_lo", {kVcc, 1}},   {"vcc_hi", {kVcc + 1, 1}},   {"m0", {kM0, 1}},
      {"exec", {kExec, 2}}, {"exec_lo", {kExec, 1}}, {"exec_hi", {kExec + 1, 1}},
  };
  Operand operand;
  if (text == "off" || text == "null") return operand;

  operand.extends_sign = unwrap(text, "sext(", ")");
  operand.negated = unwrap(text, "neg(", ")") || (!is_digit(text, 1) && unwrap(text, "-", ""));
  operand.absolute = unwrap(text, "|", "|");
  const bool is_high = unwrap(text, "", ".h");
  if (is_high || unwrap(text, "", ".l")) {
    operand.shift = 16 * is_high;
    operand.bits = 16;
    operand.keeps_rest = true;
  }

  const bool is_long_literal = unwrap(text, "lit64(", ")");
  unwrap(text, "lit(", ")");
  if (is_digit(text, text.starts_with('-'))) {
    if (text.find('.') != text.npos) {
      operand.kind = Kind::Real;
      std::from_chars(text.begin(), text.end(), operand.real);
    } else {
      operand.kind = Kind::Integer;
      operand.integer = parse_integer(text);
      operand.is_short_literal = !is_long_literal && operand.integer >> 32 == 0;
    }
    return operand;
  }
  if (const auto named = kNamed.find(text); named != kNamed.end()) {
    operand.kind = Kind::Scalar;
    std::tie(operand.first, operand.count) = named->second;
    return operand;
  }
  if (parse_registers(text, "v", Kind::Vector, 0, operand) ||
      parse_registers(text, "a", Kind::Vector, first_accumulator, operand) ||
      parse_registers(text, "s", Kind::Scalar, 0, operand) ||
      parse_registers(text, "ttmp", Kind::Scalar, kTtmp, operand)) {
    return operand;
  }
  return std::nullopt;
}

}  // namespace sdpa_rocm::emulator

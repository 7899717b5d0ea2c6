#include <algorithm>
#include <map>

#include "decoder.h"

namespace sdpa_rocm::emulator {
namespace {

using Value = std::string_view;

struct Modifier {
  uint32_t groups;
  void (*apply)(Instruction&, Value);
};

// "[1,0,3]" as a number whose lowest `bits` hold the first item.
uint8_t parse_list(Value list, int bits = 1) {
  uint8_t packed = 0;
  for (size_t i = 0; 2 * i + 2 < list.size(); ++i) packed |= (list[2 * i + 1] - '0') << bits * i;
  return packed;
}

size_t first_source(const Instruction& instruction) {
  return std::ranges::count(instruction.opcode->roles, 'd');
}

Dpp& dpp(Instruction& instruction) {
  auto& control = instruction.modifiers.dpp;
  return control ? *control : control.emplace();
}

template <auto source_of>
void set_dpp(Instruction& instruction, Value value) {
  const int amount = value.empty()            ? 0
                     : value.starts_with('[') ? parse_list(value, 2)
                                              : parse_integer(value);
  for (int lane = 0; lane < kMostLanes; ++lane)
    dpp(instruction).source[lane] = source_of(lane, amount);
}

constexpr int quad_perm(int lane, int picks) { return (lane & ~3) | (picks >> 2 * (lane & 3) & 3); }
constexpr int row_shl(int lane, int amount) { return lane % 16 + amount < 16 ? lane + amount : -1; }
constexpr int row_shr(int lane, int amount) { return lane % 16 >= amount ? lane - amount : -1; }
constexpr int row_ror(int lane, int amount) { return (lane & ~15) | ((lane - amount) & 15); }
constexpr int row_bcast(int lane, int last) { return (lane & ~last) - 1; }
constexpr int row_newbcast(int lane, int pick) { return (lane & ~15) | pick; }
constexpr int row_xmask(int lane, int mask) { return lane ^ mask; }
constexpr int row_mirror(int lane, int) { return lane ^ 15; }
constexpr int row_half_mirror(int lane, int) { return lane ^ 7; }

void select_part(Operand& operand, Value part) {
  if (part == "DWORD") return;
  operand.bits = part.starts_with("WORD") ? 16 : 8;
  operand.shift = operand.bits * (part.back() - '0');
}

void set_unused(Instruction& instruction, Value rule) {
  if (rule == "UNUSED_SEXT") fail("the modifier dst_unused:UNUSED_SEXT is not emulated");
  instruction.operands[0].keeps_rest = rule == "UNUSED_PRESERVE";
}

void set_op_sel(Instruction& instruction, Value list) {
  const uint8_t picks = instruction.modifiers.op_sel = parse_list(list);
  if (!(instruction.opcode->accepts & kHalves)) return;
  // The list names the sources, then the destination.
  const size_t first = first_source(instruction);
  const size_t sources = instruction.operands.size() - first;
  for (size_t i = 0; i <= sources; ++i) {
    if (picks >> i & 1) select_part(instruction.operands[i < sources ? first + i : 0], "WORD_1");
  }
}

void set_offset(Instruction& instruction, Value value) {
  const bool is_pattern = value.starts_with("swizzle(");
  instruction.modifiers.offset = is_pattern ? instruction.immediate() : parse_integer(value);
}

void changes_no_result(Instruction&, Value) {}

using I = Instruction;
const std::map<std::string_view, Modifier> kModifiers{
    {"offset", {kOffset, set_offset}},
    {"offset0", {kTwoOffsets, [](I& i, Value v) { i.modifiers.offsets[0] = parse_integer(v); }}},
    {"offset1", {kTwoOffsets, [](I& i, Value v) { i.modifiers.offsets[1] = parse_integer(v); }}},
    {"offen", {kBuffer, [](I& i, Value) { i.modifiers.offen = true; }}},
    {"idxen", {kBuffer, [](I& i, Value) { i.modifiers.idxen = true; }}},
    {"scale_offset", {kScaledOffset, [](I& i, Value) { i.modifiers.scale_offset = true; }}},
    {"lds", {kIntoLds, changes_no_result}},  // The count of operands has picked the opcode.
    {"nv", {kCacheHints, changes_no_result}},
    {"nt", {kCacheHints, changes_no_result}},
    {"sc0", {kCacheHints, changes_no_result}},
    {"sc1", {kCacheHints, changes_no_result}},
    {"th", {kCacheHints, changes_no_result}},
    {"scope", {kCacheHints, changes_no_result}},
    {"matrix_a_reuse", {kOperandReuse, changes_no_result}},
    {"matrix_b_reuse", {kOperandReuse, changes_no_result}},

    {"clamp", {kClamp, [](I& i, Value) { i.modifiers.clamp = true; }}},
    {"bitop3", {kTruthTable, [](I& i, Value v) { i.modifiers.truth_table = parse_integer(v); }}},
    {"op_sel", {kHalves | kOpSel, set_op_sel}},
    {"op_sel_hi", {kPacked, [](I& i, Value v) { i.modifiers.op_sel_hi = parse_list(v); }}},
    {"neg_lo", {kPacked, [](I& i, Value v) { i.modifiers.neg_lo = parse_list(v); }}},
    {"neg_hi", {kPacked, [](I& i, Value v) { i.modifiers.neg_hi = parse_list(v); }}},

    {"dst_sel", {kSdwa, [](I& i, Value v) { select_part(i.operands[0], v); }}},
    {"dst_unused", {kSdwa, set_unused}},
    {"src0_sel", {kSdwa, [](I& i, Value v) { select_part(i.operands[first_source(i)], v); }}},
    {"src1_sel", {kSdwa, [](I& i, Value v) { select_part(i.operands[first_source(i) + 1], v); }}},

    {"quad_perm", {kDpp, set_dpp<quad_perm>}},
    {"row_shl", {kDpp, set_dpp<row_shl>}},
    {"row_shr", {kDpp, set_dpp<row_shr>}},
    {"row_ror", {kDpp, set_dpp<row_ror>}},
    {"row_bcast", {kDpp, set_dpp<row_bcast>}},
    {"row_newbcast", {kDpp, set_dpp<row_newbcast>}},
    {"row_xmask", {kDpp, set_dpp<row_xmask>}},
    {"row_mirror", {kDpp, set_dpp<row_mirror>}},
    {"row_half_mirror", {kDpp, set_dpp<row_half_mirror>}},
    {"row_mask", {kDpp, [](I& i, Value v) { dpp(i).row_mask = parse_integer(v); }}},
    {"bank_mask", {kDpp, [](I& i, Value v) { dpp(i).bank_mask = parse_integer(v); }}},
    {"bound_ctrl", {kDpp, [](I& i, Value) { dpp(i).zero_if_missing = true; }}},
};

}  // namespace

void apply_modifier(std::string_view token, Instruction& instruction) {
  const size_t colon = token.find(':');
  const auto found = kModifiers.find(token.substr(0, colon));
  if (found == kModifiers.end() || !(found->second.groups & instruction.opcode->accepts)) {
    fail("the modifier ", token, " is not emulated");
  }
  found->second.apply(instruction, colon == token.npos ? "" : token.substr(colon + 1));
}

}  // namespace sdpa_rocm::emulator

// Vector moves, integer arithmetic and bit operations.
#include "lanewise.h"

namespace sdpa_rocm::emulator {
namespace {

u32 product_u24(u32 a, u32 b) { return (a & 0xffffff) * (b & 0xffffff); }
u32 product_i24(i32 a, i32 b) { return i64{a << 8 >> 8} * (b << 8 >> 8); }

u32 by_table(u32 a, u32 b, u32 c, TruthTable table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    result |=
        -(table.bits >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

u32 permuted_bytes(u32 high, u32 low, u32 picks) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const int pick = field(picks, 8 * i, 8);
    const u32 byte = pick < 8    ? field(bytes, 8 * pick, 8)
                     : pick < 12 ? 0xff * field(bytes, 16 * (pick - 8) + 15, 1)
                                 : 0xff * (pick > 12);
    result |= byte << 8 * i;
  }
  return result;
}

i32 extract_signed(i32 value, u32 first, u32 width) {
  const int spare = 32 - (width & 31);
  return spare == 32 ? 0 : value >> (first & 31) << spare >> spare;
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  const Lanes first = wave.read(instruction[0]);
  wave.write(instruction[0], wave.read(instruction[1]), wave.exec());
  wave.write(instruction[1], first, wave.exec());
}

void add_moves(Table& table) {
  table.add("v_mov_b32 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32",
            lanewise([](u32 a) { return a; }));
  table.add("v_mov_b16", lanewise([](Half a) { return a; }));
  table.add("v_mov_b64", lanewise([](u64 a) { return a; }));
  table.add("v_swap_b32", {swap_registers, "dx"});
  table.add("v_cndmask_b32", lanewise([](u32 a, u32 b, bool pick) { return pick ? b : a; }));
  table.add("v_cndmask_b32", lanewise([](u32 a, u32 b, Vcc pick) { return pick.is_set ? b : a; }));
  table.add("v_cndmask_b16", lanewise([](Half a, Half b, bool pick) { return pick ? b : a; }));
  table.add("v_alignbit_b32", lanewise([](u32 a, u32 b, u32 n) {
              return static_cast<u32>((u64{a} << 32 | b) >> (n & 31));
            }));
  table.add("v_perm_b32", lanewise([](u32 a, u32 b, u32 c) { return permuted_bytes(a, b, c); }));
}

void add_sums(Table& table) {
  table.add("v_add_i32 v_add_nc_i32", lanewise([](u32 a, u32 b) { return a + b; }));
  table.add("v_add_u32 v_add_nc_u32", lanewise([](u32 a, u32 b, Clamp clamp) {
              return clamp.is_set && a + b < a ? ~0u : a + b;
            }));
  table.add("v_sub_i32 v_sub_nc_i32", lanewise([](u32 a, u32 b) { return a - b; }));
  table.add("v_sub_u32 v_sub_nc_u32",
            lanewise([](u32 a, u32 b, Clamp clamp) { return clamp.is_set && b > a ? 0 : a - b; }));
  table.add("v_subrev_u32 v_subrev_nc_u32", lanewise([](u32 a, u32 b) { return b - a; }));
  table.add("v_add_nc_u16 v_add_u16", lanewise([](u16 a, u16 b) -> u16 { return a + b; }));
  table.add("v_sub_nc_u16 v_sub_u16", lanewise([](u16 a, u16 b) -> u16 { return a - b; }));
  table.add("v_add_nc_u64", lanewise([](u64 a, u64 b) { return a + b; }));
  table.add("v_sub_nc_u64", lanewise([](u64 a, u64 b) { return a - b; }));
  table.add("v_add_co_u32", lanewise([](u32 a, u32 b) { return with_carry(u64{a} + b); }));
  table.add("v_addc_co_u32 v_add_co_ci_u32",
            lanewise([](u32 a, u32 b, bool carry) { return with_carry(u64{a} + b + carry); }));
  table.add("v_sub_co_u32", lanewise([](u32 a, u32 b) { return with_carry(u64{a} - b); }));
  table.add("v_subb_co_u32 v_sub_co_ci_u32",
            lanewise([](u32 a, u32 b, bool borrow) { return with_carry(u64{a} - b - borrow); }));
  table.add("v_subrev_co_u32", lanewise([](u32 a, u32 b) { return with_carry(u64{b} - a); }));
  table.add("v_subbrev_co_u32 v_subrev_co_ci_u32",
            lanewise([](u32 a, u32 b, bool borrow) { return with_carry(u64{b} - a - borrow); }));
  table.add("v_add3_u32", lanewise([](u32 a, u32 b, u32 c) { return a + b + c; }));
  table.add("v_xad_u32", lanewise([](u32 a, u32 b, u32 c) { return (a ^ b) + c; }));
  table.add("v_add_lshl_u32", lanewise([](u32 a, u32 b, u32 n) { return (a + b) << (n & 31); }));
  table.add("v_lshl_add_u32", lanewise([](u32 a, u32 n, u32 b) { return (a << (n & 31)) + b; }));
  table.add("v_lshl_add_u64", lanewise([](u64 a, u32 n, u64 b) { return (a << (n & 7)) + b; }));
}

template <typename T>
void add_extremes(Table& table, const std::string& type) {
  table.add("v_min_" + type, lanewise([](T a, T b) { return std::min(a, b); }));
  table.add("v_max_" + type, lanewise([](T a, T b) { return std::max(a, b); }));
}

template <typename T>
void add_extremes_of_three(Table& table, const std::string& type) {
  table.add("v_min3_" + type, lanewise([](T a, T b, T c) { return std::min({a, b, c}); }));
  table.add("v_max3_" + type, lanewise([](T a, T b, T c) { return std::max({a, b, c}); }));
  table.add("v_maxmin_" + type,
            lanewise([](T a, T b, T c) { return std::min(std::max(a, b), c); }));
  table.add("v_minmax_" + type,
            lanewise([](T a, T b, T c) { return std::max(std::min(a, b), c); }));
  table.add("v_med3_" + type,
            lanewise([](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); }));
}

void add_products(Table& table) {
  table.add("v_mul_lo_u32", lanewise([](u32 a, u32 b) { return a * b; }));
  table.add("v_mul_hi_u32", lanewise([](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; }));
  table.add("v_mul_u64", lanewise([](u64 a, u64 b) { return a * b; }));
  table.add("v_mul_u32_u24", lanewise([](u32 a, u32 b) { return product_u24(a, b); }));
  table.add("v_mul_i32_i24", lanewise([](i32 a, i32 b) { return product_i24(a, b); }));
  table.add("v_mad_u32", lanewise([](u32 a, u32 b, u32 c) { return a * b + c; }));
  table.add("v_mad_u32_u24", lanewise([](u32 a, u32 b, u32 c) { return product_u24(a, b) + c; }));
  table.add("v_mad_i32_i24", lanewise([](i32 a, i32 b, u32 c) { return product_i24(a, b) + c; }));
  table.add("v_mad_nc_u64_u32", lanewise([](u32 a, u32 b, u64 c) { return u64{a} * b + c; }));
  table.add("v_mad_nc_i64_i32",
            lanewise([](i32 a, i32 b, u64 c) -> u64 { return i64{a} * b + c; }));
  table.add("v_mad_i64_i32", lanewise([](i32 a, i32 b, i64 c) {
              const __int128 sum = static_cast<__int128>(a) * b + c;
              return Flagged{static_cast<i64>(sum), sum < 0};
            }));
  table.add("v_mad_u64_u32", lanewise([](u32 a, u32 b, u64 c) {
              const u64 sum = u64{a} * b + c;
              return Flagged{sum, sum < c};
            }));
}

template <typename T>
void add_shifts(Table& table, const std::string& size) {
  static constexpr u32 kMask = 8 * sizeof(T) - 1;
  using Count = std::conditional_t<sizeof(T) == 2, u16, u32>;
  table.add("v_lshlrev_b" + size, lanewise([](Count n, T a) -> T { return a << (n & kMask); }));
  table.add("v_lshrrev_b" + size, lanewise([](Count n, T a) -> T { return a >> (n & kMask); }));
  table.add("v_ashrrev_i" + size,
            lanewise([](Count n, std::make_signed_t<T> a) -> T { return a >> (n & kMask); }));
}

// On gfx950 too, this one leaves the other half of its destination alone.
void by_table_16(Wave& wave, const Instruction& instruction) {
  const Lanes a = wave.read(instruction[1]), b = wave.read(instruction[2]);
  Lanes result = wave.read(instruction[3]);
  for (int lane = 0; lane < wave.lanes; ++lane) {
    result[lane] =
        by_table(a[lane], b[lane], result[lane], {{}, instruction.modifiers.truth_table});
  }
  Operand half = instruction[0];
  half.bits = 16;
  half.keeps_rest = true;
  wave.write(half, result, wave.exec());
}

void add_bitwise(Table& table) {
  table.add("v_not_b32", lanewise([](u32 a) { return ~a; }));
  table.add("v_and_b32", lanewise([](u32 a, u32 b) { return a & b; }));
  table.add("v_or_b32", lanewise([](u32 a, u32 b) { return a | b; }));
  table.add("v_xor_b32", lanewise([](u32 a, u32 b) { return a ^ b; }));
  table.add("v_cvt_u32_u16", lanewise([](u16 a) -> u32 { return a; }));
  table.add("v_and_b16", lanewise([](u16 a, u16 b) -> u16 { return a & b; }));
  table.add("v_or_b16", lanewise([](u16 a, u16 b) -> u16 { return a | b; }));
  table.add("v_or3_b32", lanewise([](u32 a, u32 b, u32 c) { return a | b | c; }));
  table.add("v_xor3_b32", lanewise([](u32 a, u32 b, u32 c) { return a ^ b ^ c; }));
  table.add("v_and_or_b32", lanewise([](u32 a, u32 b, u32 c) { return (a & b) | c; }));
  table.add("v_lshl_or_b32", lanewise([](u32 a, u32 n, u32 b) { return a << (n & 31) | b; }));
  table.add("v_bfi_b32", lanewise([](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); }));
  table.add("v_bfe_u32", lanewise([](u32 a, u32 first, u32 width) -> u32 {
              return field(a, first & 31, width & 31);
            }));
  table.add("v_bfe_i32",
            lanewise([](i32 a, u32 first, u32 width) { return extract_signed(a, first, width); }));
  table.add("v_bfrev_b32", lanewise([](u32 a) { return reversed_bits(a); }));
  table.add("v_bcnt_u32_b32", lanewise([](u32 a, u32 b) { return std::popcount(a) + b; }));
  table.add("v_ffbl_b32 v_ctz_i32_b32",
            lanewise([](u32 a) -> i32 { return a ? std::countr_zero(a) : -1; }));
  table.add("v_ffbh_i32 v_cls_i32", lanewise([](i32 a) { return sign_bits(a); }));
  table.add("v_bitop2_b32",
            lanewise([](u32 a, u32 b, TruthTable t) { return by_table(a, b, 0, t); }));
  table.add("v_bitop3_b32",
            lanewise([](u32 a, u32 b, u32 c, TruthTable t) { return by_table(a, b, c, t); }));
  table.add("v_bitop3_b16", {by_table_16, "d012", kTruthTable | kHalves});
}

}  // namespace

void add_vector_integer(Table& table) {
  add_moves(table);
  add_sums(table);
  add_extremes<i32>(table, "i32");
  add_extremes<u32>(table, "u32");
  add_extremes<i64>(table, "i64");
  add_extremes_of_three<i32>(table, "i32");
  add_extremes_of_three<u32>(table, "u32");
  add_products(table);
  add_shifts<u16>(table, "16");
  add_shifts<u32>(table, "32");
  add_shifts<u64>(table, "64");
  add_bitwise(table);
}

}  // namespace sdpa_rocm::emulator

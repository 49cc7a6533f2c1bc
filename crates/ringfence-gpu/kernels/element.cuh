// Element arithmetic, bit for bit that of `ringfence-reduce`.
//
// Folds wait for memory, not for arithmetic. So the operator and the variant of a type are
// run-time values and the rare cases are calls, which keeps the code quick to compile at start-up.
#pragma once
#include "machine.cuh"

constexpr u32 INFINITE_BITS = 0x7f800000;

__noinline__ u64 divide_integer(u64 raw, u64 sign, u32 divisor) {
  u64 mask = sign ? 2 * sign - 1 : ~0ull;
  return raw & sign ? 0 - ((0 - raw) & mask) / divisor : raw / divisor;
}

__noinline__ float divide_float(float value, u32 divisor) {
  return __fdiv_rn(value, divisor);
}

// `variant` is 1 for a signed type.
template <class Bits, class Register> struct Integer {
  using Raw = Bits;
  using Wide = Register;
  static constexpr bool BITWISE = sizeof(Bits) == 4, NARROWS_BY_CALL = false;

  static Wide sign(u32 variant) { return Wide(variant) << (8 * sizeof(Bits) - 1); }
  static Wide from_bits(u64 bits) { return bits; }
  static Wide widen(Raw raw, u32) { return raw; }
  static Raw narrow(Wide wide, u32) { return wide; }
  static Wide add(Wide a, Wide b) { return a + b; }
  static Wide multiply(Wide a, Wide b) { return a * b; }
  static Wide pick(Wide a, Wide b, bool greater, u32 variant) {
    return ((b ^ sign(variant)) > (a ^ sign(variant))) == greater ? b : a;
  }
  static Wide divide(Wide a, u32 divisor, u32 variant) {
    return divide_integer(Raw(a), sign(variant), divisor);
  }
};

template <class Float> struct Ordered {
  using Wide = Float;
  static constexpr bool BITWISE = false, NARROWS_BY_CALL = false;

  static Wide pick(Wide a, Wide b, bool greater, u32) {
    return (greater ? b > a : b < a) | (b != b) ? b : a;
  }
};

// The `_rn` forms are never contracted into a fused multiply-add.
struct Single : Ordered<float> {
  static Wide from_bits(u64 bits) { return __uint_as_float(bits); }
  static Wide add(Wide a, Wide b) { return __fadd_rn(a, b); }
  static Wide multiply(Wide a, Wide b) { return __fmul_rn(a, b); }
  static Wide divide(Wide a, u32 divisor, u32) { return divide_float(a, divisor); }
};

struct Float64 : Ordered<double> {
  using Raw = u64;
  static Wide from_bits(u64 bits) { return __longlong_as_double(bits); }
  static Wide widen(Raw raw, u32) { return from_bits(raw); }
  static Raw narrow(Wide wide, u32) { return __double_as_longlong(wide); }
  static Wide add(Wide a, Wide b) { return __dadd_rn(a, b); }
  static Wide multiply(Wide a, Wide b) { return __dmul_rn(a, b); }
  static Wide divide(Wide a, u32 divisor, u32) { return __ddiv_rn(a, divisor); }
};

struct Float32 : Single {
  using Raw = u32;
  static Wide widen(Raw raw, u32) { return __uint_as_float(raw); }
  static Raw narrow(Wide wide, u32) { return __float_as_uint(wide); }
};

struct Float16 : Single {
  using Raw = u16;
  static Wide widen(Raw raw, u32) { return half_to_float(raw); }
  static Raw narrow(Wide wide, u32) { return float_to_half(wide); }
  static u32 narrow_pair(Wide low, Wide high) { return narrow(low, 0) | u32(narrow(high, 0)) << 16; }
};

struct Bfloat16 : Single {
  using Raw = u16;
  static Wide widen(Raw raw, u32) { return __uint_as_float(u32(raw) << 16); }
  static Raw narrow(Wide wide, u32) {
    u32 bits = __float_as_uint(wide);
    return wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static u32 narrow_pair(Wide low, Wide high) {
    return quickest_bfloat16_pair(narrow(low, 0) | u32(narrow(high, 0)) << 16, low, high);
  }
};

// For the three types that models use.
template <class Visit> inline auto with_float_type(Family family, Visit visit) {
  return family == FLOAT32 ? visit(Float32{}) : family == BFLOAT16 ? visit(Bfloat16{}) : visit(Float16{});
}

// Elements may lie at any address.
__noinline__ float load_element(u64 start, u64 index, Family family) {
  return with_float_type(family, [&](auto type) {
    typename decltype(type)::Raw raw = 0;
    if (start % sizeof raw == 0) return type.widen(((const decltype(raw) *)start)[index], 0);
    for (u32 i = 0; i < sizeof raw; i++) raw |= u32(((const u8 *)start)[index * sizeof raw + i]) << 8 * i;
    return type.widen(raw, 0);
  });
}

__noinline__ void store_element(u64 start, u64 index, Family family, float value) {
  with_float_type(family, [&](auto type) {
    auto raw = type.narrow(value, 0);
    if (start % sizeof raw == 0) return void(((decltype(raw) *)start)[index] = raw);
    for (u32 i = 0; i < sizeof raw; i++) ((u8 *)start)[index * sizeof raw + i] = raw >> 8 * i;
  });
}

__noinline__ u32 narrow_float8(float wide, bool e4m3) {
  u32 bits = __float_as_uint(wide), magnitude = bits & 0x7fffffff;
  u32 dropped = e4m3 ? 20 : 21, rebias = (e4m3 ? 120 : 112) << 23, largest = e4m3 ? 0x7e : 0x7b;
  // Adding the anchor leaves the subnormal digits at the bottom, rounded by the hardware.
  u32 anchor = rebias + ((dropped + 1) << 23);
  float anchored = __fadd_rn(__uint_as_float(magnitude), __uint_as_float(anchor));
  u32 half_to_even = (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  u32 finite = magnitude < rebias + (1 << 23) ? __float_as_uint(anchored) - anchor
                                              : (magnitude - rebias + half_to_even) >> dropped;
  u32 number = magnitude == INFINITE_BITS && !e4m3 ? 0x7c : least(finite, largest);
  return (magnitude > INFINITE_BITS ? 0x7f : number) | bits >> 31 << 7;
}

// `variant` is 1 for e4m3, and 0 for e5m2, which is the top byte of a half.
struct Float8 : Single {
  static constexpr bool NARROWS_BY_CALL = true;
  using Raw = u8;
  static Wide widen(Raw raw, u32 variant) {
    u32 magnitude = raw & 0x7f, shift = magnitude == 0x7f ? 8 : 8 - variant;
    return __fmul_rn(half_to_float((raw & 0x80) << 8 | magnitude << shift), variant ? 256 : 1);
  }
  static Raw narrow(Wide wide, u32 variant) { return narrow_float8(wide, variant); }
};

template <class Raw> inline Raw element(const Vector &vector, u32 index) {
  if constexpr (sizeof(Raw) == 8)
    return vector.words[2 * index] | u64(vector.words[2 * index + 1]) << 32;
  else
    return vector.words[index * sizeof(Raw) / 4] >> (index * sizeof(Raw) % 4 * 8);
}

// The vector must start zeroed.
template <class Raw> inline void set_element(Vector &vector, u32 index, Raw raw) {
  if constexpr (sizeof(Raw) == 8)
    vector.words[2 * index] = raw, vector.words[2 * index + 1] = raw >> 32;
  else
    vector.words[index * sizeof(Raw) / 4] |= u32(raw) << (index * sizeof(Raw) % 4 * 8);
}

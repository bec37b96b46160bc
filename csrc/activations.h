// The inputs and the results of linear.
#pragma once

// To whole steps of any kernel.
INLINE i64 padded_width(const Table& table) { return round_up(table.format.width, 128); }

// Reads `count` values; the other lanes are zero.
INLINE Floats read(const Array& array, i64 at, i64 count) {
  const u8* const from = array.data + at * size_of(array.type);
  if (count >= kLanes) return load_as_floats(from, array.type);
  u8 part[sizeof(Floats)] = {};
  std::memcpy(part, from, count * size_of(array.type));
  return load_as_floats(part, array.type);
}

// Writes the results of `count` rows from `row` on, adding the bias.
INLINE void write_results(const LinearCall& call, i64 token, i64 row, Floats results, i64 count) {
  if (call.bias) results += load_floats(call.bias.data + 4 * row, count);
  write(call.out, token * call.table.rows + row, results, count);
}

// One token as the stored rows see it: in float32, transformed, and padded with zeros.
struct Token {
  explicit Token(const LinearCall& call) : call(call), values(padded_width(call.table)) {}

  void take(i64 token) {
    const i64 width = call.table.format.width;
    for (i64 at = 0; at < width; at += kLanes) store(values + at, read(call.x, token * width + at, width - at));
    shift = call.table.format.adaptive ? Transform(call.table).project(values) : 0;
  }

  const LinearCall& call;
  const Row values;
  float shift;  // its product with an adaptive table's mean
};

// Quantized activations. A result is step * (the sum over groups of share * its integer sum) + shift,
// where `step` is the token's scale. 8-bit ("narrow") activations have a relative scale, the share,
// for each of the table's groups; for 16-bit ("wide") ones it is 1.
class Activations {
 public:
  Activations(const Table& table, i64 tokens)
      : columns(padded_width(table)), layout_(table.format.layouts[0]), groups_(round_up(layout_.groups, 16)),
        stride_(2 * groups_ + columns / 2 + 16), memory_(4 * tokens * stride_) {}

  template <class Sum>
  void round(i64 token, const Token& input) const {
    const int width = layout_.width;
    const float peak = peak_of(input.values, width);
    shift(token) = input.shift;
    // NaN or infinity in a token makes all its results NaN.
    step(token) = peak < __builtin_inff() ? peak / Sum::kLargest : __builtin_nanf("");
    if (!(peak < __builtin_inff())) return;
    for (int group = 0, begin = 0; begin < width; ++group, begin += layout_.group) {
      const int count = min(layout_.group, width - begin);
      const float* const from = input.values + begin;
      const float own = Sum::kWords == 1 && count < width ? peak_of(from, count) : peak;
      Ints high{}, low{};  // summed separately, so that neither overflows
      for (int at = 0; at < count; at += kLanes) {
        const Floats scaled = present(from, at, count) * (Sum::kLargest / own);
        const Ints rounded = __builtin_convertvector(nearest(scaled), Ints);
        store(values(token) + begin + at, __builtin_convertvector(rounded, Halves));
        high += rounded >> 8, low += rounded & 255;
      }
      shares(token)[group] = own / peak;
      group_sums(token)[group] = own / peak * reduce(fma(to_floats(high), splat(256), to_floats(low)), add)[0];
    }
  }

  INLINE float* group_sums(i64 token) const { return memory_.as<float>() + token * stride_; }  // times the shares
  INLINE float* shares(i64 token) const { return group_sums(token) + groups_; }
  INLINE short* values(i64 token) const { return reinterpret_cast<short*>(shares(token) + groups_); }
  INLINE float& step(i64 token) const { return group_sums(token + 1)[-1]; }
  INLINE float& shift(i64 token) const { return group_sums(token + 1)[-2]; }

  const i64 columns;  // the width, padded with zeros

 private:
  static INLINE Floats present(const float* from, int at, int count) {
    return lane_numbers() < count - at ? load<Floats>(from + at) : Floats{};
  }
  static INLINE float peak_of(const float* from, int count) {
    Floats peaks = splat(0x1p-100f);
    for (int at = 0; at < count; at += kLanes) peaks = greater(peaks, abs(present(from, at, count)));
    return reduce(peaks, greater)[0];
  }

  const Layout& layout_;
  const i64 groups_, stride_;  // a token's floats have room for a last vector that overruns
  const Buffer memory_;
};

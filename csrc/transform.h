// An adaptive table's transform. formats/transform.py defines it.
#pragma once

template <int Distance = 1>
INLINE Floats hadamard_in_vector(Floats v) {
  const Floats sign = (lane_numbers() & Distance) ? splat(-1) : splat(1);
  v = fma(v, sign, shuffle<partner<Distance>>(v, v));
  if constexpr (2 * Distance < kLanes) return hadamard_in_vector<2 * Distance>(v);
  return v;
}

// The butterflies among Count vectors that lie `stride` apart; with First, those inside them too.
template <int Count, bool First>
INLINE void hadamard_pass(float* values, int size, int stride, float norm) {
  for (int block = 0; block < size; block += Count * stride)
    for (float* at = values + block; at < values + block + stride; at += kLanes) {
      Floats v[Count];
      UNROLL for (int i = 0; i < Count; ++i) {
        v[i] = load<Floats>(at + i * stride);
        if (First) v[i] = hadamard_in_vector(v[i] * norm);
      }
      UNROLL for (int distance = 1; distance < Count; distance *= 2)
        UNROLL for (int i = 0; i < Count; ++i) {
          if (i & distance) continue;
          const Floats a = v[i], b = v[i + distance];
          v[i] = a + b;
          v[i + distance] = a - b;
        }
      UNROLL for (int i = 0; i < Count; ++i) store(at + i * stride, v[i]);
    }
}

// The orthonormal Walsh-Hadamard transform of a power of two, in place.
void hadamard(float* values, int size) {
  if (size < 2) return;
  const float norm = 1 / __builtin_sqrtf(size);
  if (size < kLanes) {
    // Among zeros, the first lanes of the whole vector's transform are this one.
    const Floats mixed = hadamard_in_vector(load_floats(values, size) * norm);
    std::memcpy(values, &mixed, 4 * size);
    return;
  }
  int done = size >= 8 * kLanes ? 8 * kLanes : kLanes;
  if (done > kLanes)
    hadamard_pass<8, true>(values, size, kLanes, norm);
  else
    hadamard_pass<1, true>(values, size, kLanes, norm);
  for (; 4 * done <= size; done *= 4) hadamard_pass<4, false>(values, size, done, norm);
  if (done < size) hadamard_pass<2, false>(values, size, done, norm);
}

// Its rows are aligned and padded to whole vectors.
class Transform {
 public:
  explicit Transform(const Table& table) : table_(table), width_(table.format.width) {
    leading_ = 1 << (31 - __builtin_clz(width_));
    trailing_ = width_ > leading_ ? 2 : 0;
    while (trailing_ && trailing_ < min(leading_, 2 * (width_ - leading_))) trailing_ *= 2;
  }

  // Emits the row that `coded` stands for, with `means` times the mean. Overwrites `coded`.
  template <class Emit>
  INLINE void restore(float* coded, float means, Emit emit) const {
    hadamard(coded, leading_);
    multiply(coded, kSigns);
    hadamard(coded + width_ - trailing_, trailing_);
    const float *mean = table_.transform(kMean), *gain = table_.transform(kGain);
    for (int column = 0, width = width_; column < width; column += kLanes)
      emit(column, fma(load<Floats>(coded + column), load<Floats>(gain + column),
                       load<Floats>(mean + column) * means));
  }

  // Turns an input into the one for the coded rows, and returns its product with the mean.
  float project(float* x) const {
    Floats shift{};
    for (int column = 0; column < width_; column += kLanes)
      shift = fma(load<Floats>(x + column), load<Floats>(table_.transform(kMean) + column), shift);
    multiply(x, kGain);
    hadamard(x + width_ - trailing_, trailing_);
    multiply(x, kSigns);
    hadamard(x, leading_);
    return reduce(shift, add)[0];
  }

 private:
  INLINE void multiply(float* row, TransformVector vector) const {
    const float* factors = table_.transform(vector);
    for (int column = 0, width = width_; column < width; column += kLanes)
      store(row + column, load<Floats>(row + column) * load<Floats>(factors + column));
  }

  const Table& table_;
  int width_, leading_, trailing_;
};

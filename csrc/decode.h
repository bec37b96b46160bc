// Packed rows to floats, for any layout.
#pragma once

// A value is (code - zero) * scale + offset. Each field holds kLanes consecutive groups.
struct GroupTerms {
  Floats scale, zero, offset;
};

// Lanes past the row's last group hold anything, NaN included.
INLINE GroupTerms load_terms(const Layout& layout, const u8* row, int first_group) {
  const Type type = layout.scale_type;
  const int at = first_group * size_of(type);
  GroupTerms terms{load_as_floats(row + layout.code_bytes + at, type), splat(layout.zero), Floats{}};
  if (layout.grid == Grid::offset) terms.offset = load_as_floats(row + layout.offsets_at + at, type);
  if (layout.grid == Grid::zero_point)
    terms.zero = to_floats(widen_bytes(row + layout.offsets_at + first_group));
  return terms;
}

class Decoder {
 public:
  Decoder() = default;
  explicit Decoder(const Layout& layout) : layout_(&layout) {
    if (layout.trellis) trellis_ = TrellisReader(layout.bits);
    for (int phase = 0; phase < kPhases; ++phase) {
      const Ints bit = lane_numbers() * layout.bits + phase * kLanes * layout.bits % 8;
      const Ints shift = bit & 7;
      fields_[phase] = {((bit >> 3) * 0x0101 + 0x0100) & 0x0f0f,
                        (Ints{} + ((1 << layout.bits) - 1)) << shift, (Floats)((127 - shift) << 23)};
    }
  }

  // Calls emit(column, values) for each vector of the row. Lanes past the width hold anything.
  template <class Emit>
  INLINE void operator()(const u8* row, Emit emit) const {
    const Layout layout = *layout_;
    if (layout.trellis) return decode_trellis(row, emit);
    const Fields fields[2] = {fields_[0], fields_[kPhases - 1]};
    auto decode = [&](int column, const GroupTerms& terms) __attribute__((always_inline)) {
      const Fields& field = fields[column / kLanes % kPhases];
      const Ints bytes = shuffle_bytes(repeat<16>(row + (column * layout.bits >> 3)), field.bytes);
      const Floats code = fma(to_floats(bytes & field.mask), field.unshift, -terms.zero);
      return fma(code, terms.scale, terms.offset);
    };
    if (layout.groups > 1 && layout.group % kLanes) {
      for (int column = 0; column < layout.width; column += kLanes) {
        const int first = column / layout.group;
        const Ints group = (lane_numbers() + column) / layout.group - first;
        emit(column, decode(column, spread(load_terms(layout, row, first), group)));
      }
      return;
    }
    for (int first = 0, column = 0; first < layout.groups; first += kLanes) {
      const GroupTerms block = load_terms(layout, row, first);
      Ints group{};
      for (int left = min(kLanes, layout.groups - first); left; --left, group += 1) {
        const GroupTerms terms = spread(block, group);
        for (const int end = min(column + layout.group, layout.width); column < end; column += kLanes)
          emit(column, decode(column, terms));
      }
    }
  }

 private:
  // Four codes of an odd width end in the middle of a byte, so every other vector starts there.
  static constexpr int kPhases = kLanes == 4 ? 2 : 1;

  // Each lane takes the two bytes that hold its code and masks it in place. The shift down comes
  // free with the multiply-add that subtracts the zero point.
  struct Fields {
    Ints bytes, mask;
    Floats unshift;
  };

  template <class Emit>
  INLINE void decode_trellis(const u8* row, Emit emit) const {
    const int width = layout_->width, bits = layout_->bits;
    const float scale = load_terms(*layout_, row, 0).scale[0];
    for (int first = 0; first < width; first += kStepCodes) {
      u8 levels[2 * kStepCodes];
      store(levels, trellis_(row + first / 8 * bits, first == 0));
      for (int at = 0; at < min(kStepCodes, width - first); at += kLanes)
        emit(first + at, to_floats(widen_bytes(levels + at) - kLevelZero) * scale);
    }
  }

  INLINE GroupTerms spread(GroupTerms terms, Ints group) const {
    terms.scale = permute(terms.scale, group);
    if (layout_->grid == Grid::offset) terms.offset = permute(terms.offset, group);
    if (layout_->grid == Grid::zero_point) terms.zero = permute(terms.zero, group);
    return terms;
  }

  const Layout* layout_;
  Fields fields_[kPhases];
  TrellisReader trellis_;
};

void unpack(const UnpackCall& call) {
  const Table &from = call.table, &to = call.unpacked;
  for (int tier = 1; tier < kTiers; ++tier) {
    const Layout &packed = from.format.layouts[tier], &wide = to.format.layouts[tier];
    const TrellisReader levels(packed.trellis ? packed.bits : 1);
    const int scale_bytes = packed.row_bytes - packed.code_bytes;
    parallel(from.format.tier_rows[tier], 1 + (1 << 20) / wide.width, call.threads, [&](i64 begin, i64 end) {
      for (i64 slot = begin; slot < end; ++slot) {
        const u8* const row = from.row(tier, slot);
        u8* const out = const_cast<u8*>(to.tiers[tier]) + slot * wide.row_bytes;
        if (!packed.trellis) std::memcpy(out, row, packed.code_bytes);
        for (int at = 0; packed.trellis && at < wide.width; at += kStepCodes) {
          const Ints found = levels(row + at / 8 * packed.bits, at == 0);
          std::memcpy(out + at, &found, min(kStepCodes, wide.width - at));
        }
        std::memcpy(out + wide.code_bytes, row + packed.code_bytes, scale_bytes);
      }
      return true;
    });
  }
}
